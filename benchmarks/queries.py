"""Random queries sampled from a corpus's text and directories, and timing helpers."""

import random
import re
import time

import numpy as np
import polars as pl

from corpuscle.query.catalog.directories import get_directory_table
from corpuscle.utils.globs import escape_regex

_SAMPLE_CHARS = 20_000


class QuerySampler:
    def __init__(self, view, seed):
        self._view = view
        self.rng = random.Random(seed)
        self._rows = np.flatnonzero(view.catalog.columns["text_bytes"] > 100)

    def draw_row(self):
        """Return the catalog row of a random file with text."""
        return int(self.rng.choice(self._rows))

    def _draw_text(self):
        text = self._view.read_document_at(self.draw_row()).markdown
        start = self.rng.randrange(max(1, len(text) - _SAMPLE_CHARS))
        return text[start : start + _SAMPLE_CHARS]

    def _draw_words(self, min_words, max_words):
        """Return consecutive words from a random sentence."""
        while True:
            words = self.rng.choice(re.split(r"[.\n]", self._draw_text())).split()
            if len(words) >= (length := self.rng.randint(min_words, max_words)):
                start = self.rng.randint(0, len(words) - length)
                if re.search(r"[a-z]{4}", text := " ".join(words[start : start + length])):
                    return text

    def draw_long_word(self):
        return max(re.findall(r"[A-Za-z]+", self._draw_words(4, 8)), key=len)

    def draw_literal_pattern(self):
        """Return a reference number or part of one, a phrase (optionally caseless), an alternation or a wildcard."""
        reference = (re.findall(r"[A-Z]{3}-\d{7}", self._draw_text()) or [self.draw_long_word()])[0]
        return (
            self.rng.choice(
                [
                    lambda: reference,
                    lambda: reference[-6:-1],
                    lambda: escape_regex(self._draw_words(3, 4)),
                    lambda: "(?i)" + escape_regex(self._draw_words(2, 3).upper()),
                    lambda: f"{self.draw_long_word()}|{self.draw_long_word()}",
                    lambda: rf"\b{self.draw_long_word()}\s+\w+",
                ]
            )()
            .replace("\\-", "-")
            .replace("\\&", "&")
            .replace("\\#", "#")
            .replace("\\~", "~")
        )

    def draw_common_word(self):
        return self.rng.choice(["the", "shall", "Agreement", "with", "that", "any"])

    def draw_nonliteral_pattern(self):
        length = self.rng.randint(3, 6)
        return self.rng.choice(
            [
                rf"\d{{{length}}}-\d{{4}}",
                rf"[A-Z]{{{length}}} [A-Z]{{9}}",
                rf"\b[A-Z]\w{{{length + 12}}}\b",
                rf"\d{{{length + 9}}}",
            ]
        )

    def draw_short_query(self):
        return self._draw_words(2, 4)

    def draw_sentence(self):
        return self._draw_words(12, 20)

    def draw_glob(self):
        return f"*{self.draw_long_word().lower()}*{self.rng.choice(['.txt', '.md'])}"

    def draw_directory(self, file_fraction):
        """Return one of the five directories whose size is closest to `file_fraction` of all files."""
        target_count = file_fraction * len(self._view.catalog.paths)
        directories = get_directory_table(self._view.catalog).table
        nearest = directories.sort((pl.col("files") / target_count).log().abs(), "path")["path"][:5]
        return self.rng.choice(nearest.to_list())


def time_calls(call, inputs):
    """Call `call` on each of `inputs`, and return the milliseconds and the results."""
    times = []
    results = []
    for value in inputs:
        started = time.perf_counter()
        results.append(call(value))
        times.append(1000 * (time.perf_counter() - started))
    return np.array(times), results


def format_percentiles(times):
    return " / ".join(f"{value:,.{0 if value >= 100 else 1}f}" for value in np.percentile(times, [50, 95]))


def print_comparison(name, corpuscle_times, peer_times, target_speedup, note=""):
    ratios = " / ".join(
        f"{ratio:.1f}x" for ratio in np.percentile(peer_times, [50, 95]) / np.percentile(corpuscle_times, [50, 95])
    )
    print(
        f"| {name} | {format_percentiles(corpuscle_times)} | {format_percentiles(peer_times)} | {ratios} | "
        f"{target_speedup}x | {note} |",
        flush=True,
    )
