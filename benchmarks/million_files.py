"""Writes a seeded archive of many text files, made of real sentences, for the benchmarks to ingest.

Lengths are log-normal, with a median of 600 bytes and a tail of long documents. Clients' sizes follow Zipf's law, one
directory directly contains 5% of the files, and 2% of files are duplicates. A file consists of runs of consecutive
sentences from one subject, after a header whose names and numbers grow the vocabulary as in a real archive.
"""

import argparse
import email
import os
import random
import re
import tarfile
from datetime import UTC, datetime
from itertools import accumulate
from pathlib import Path

SUBJECTS = {"cuad": 45, "enron-topics": 20, "hotpotqa": 8, "musique": 12, "cranfield": 8, "linked-docs": 7}
KINDS = ["contracts", "correspondence", "filings", "invoices", "minutes", "reports", "research"]
_SYLLABLES = [consonant + vowel for consonant in "bcdfghklmnprstvz" for vowel in ("a", "e", "i", "o", "u", "an", "er")]
_MEDIAN_BYTES = 600
_LOG_SIGMA = 1.0
_MAX_BYTES = 400_000


def extract_sentences(archive_path):
    sentences = []
    with tarfile.open(archive_path) as members:
        for member in members:
            if not member.name.endswith((".txt", ".md", ".eml")):
                continue
            data = members.extractfile(member).read()
            if member.name.endswith(".eml"):
                data = email.message_from_bytes(data).get_payload(decode=True) or b""
            fragments = re.split(r"(?<=[.?!;])\s+|\n\s*\n", data.decode(errors="ignore"))
            sentences += [
                line
                for fragment in fragments
                if 20 < len(line := " ".join(fragment.split())) < 900 and line.isprintable()
            ]
    return sentences


def generate_name(rng):
    return "".join(rng.choices(_SYLLABLES, k=rng.choice((2, 3, 3)))).title()


def generate_body(rng, pool):
    paragraphs = []
    remaining_bytes = min(_MAX_BYTES, _MEDIAN_BYTES * rng.lognormvariate(0, _LOG_SIGMA))
    while remaining_bytes > 100 or not paragraphs:
        start = rng.randrange(len(pool))
        paragraphs.append(" ".join(pool[start : start + rng.randint(1, 3)]))
        remaining_bytes -= len(paragraphs[-1])
    return "\n\n".join(paragraphs)


def generate_files(corpora, file_count, seed):
    """Yield each file's path, text and modification time."""
    rng = random.Random(seed)
    pools = [extract_sentences(corpora / name / "docs.tar.gz") for name in SUBJECTS]
    clients = list(dict.fromkeys(generate_name(rng).lower() for _ in range(max(5, file_count // 2500))))
    cumulative_weights = list(accumulate(1 / rank for rank in range(1, len(clients) + 1)))
    people = [f"{generate_name(rng)} {generate_name(rng)}" for _ in range(max(10, file_count // 20))]
    text = ""
    for number in range(file_count):
        year = 2026 - min(11, int(rng.expovariate(0.3)))
        quarter = rng.randint(1, 4)
        kind = rng.choice(KINDS)
        day = datetime(year, 3 * quarter - rng.randrange(3), rng.randint(1, 28), tzinfo=UTC)
        (pool,) = rng.choices(pools, SUBJECTS.values())
        (client,) = rng.choices(clients, cum_weights=cumulative_weights)
        words = re.findall(r"[A-Za-z]{4,14}", rng.choice(pool))[:3] or ["untitled"]
        if not text or rng.random() > 0.02:
            reference = f"{kind[:3].upper()}-{rng.randrange(10**7):07}"
            header = f"{' '.join(words).title()}\n{rng.choice(people)}, {day:%d %B %Y}, ref. {reference}"
            text = f"{header}\n\n{generate_body(rng, pool)}\n"
        directory = "inbox" if rng.random() < 0.05 else f"{client}/{year}/q{quarter}/{kind}"
        yield (
            f"{directory}/{'-'.join(words).lower()}-{number}{rng.choice(('.txt', '.txt', '.md'))}",
            text,
            day.timestamp(),
        )


def write_archive(corpora, target, file_count, seed=0, flat=False):
    """Write `file_count` files below `target`, or directly in it if `flat` is set."""
    files = (
        (name.rpartition("/")[2] if flat else name, *rest) for name, *rest in generate_files(corpora, file_count, seed)
    )
    directories = set()
    total_bytes = 0
    for name, text, modified_time in sorted(files):  # path order gives the disk layout of a copied archive
        path = target / name
        if path.parent not in directories:
            path.parent.mkdir(parents=True, exist_ok=True)
            directories.add(path.parent)
        total_bytes += path.write_bytes(text.encode())
        os.utime(path, (modified_time, modified_time))
    print(f"{file_count:,} files in {len(directories):,} directories, {total_bytes / 1e6:,.0f} MB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora", type=Path, help="the directory of public corpora")
    parser.add_argument("target", type=Path, help="the output directory; it must not exist")
    parser.add_argument("--files", type=int, default=1_000_000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    arguments.target.mkdir(parents=True)
    write_archive(arguments.corpora, arguments.target, arguments.files, arguments.seed)


if __name__ == "__main__":
    main()
