"""Scores and times the parsers, on one core: python -m benchmarks.parsing CORPORA {layout,rows,ocr,coverage}"""

import argparse
import functools
import json
import random
import re
import subprocess
import tarfile
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import mean

from PIL import Image
from rapidfuzz.distance import LCSseq

from benchmarks.markdown_scores import score_markdown
from corpuscle.parsing.context import ParseContext
from corpuscle.parsing.registry import parse_file
from corpuscle.schemas.settings import Settings

_NUMBER = r"\(?-?\d[\d,]*(?:\.\d+)?\)?"
# A table row in `pdftotext -layout` output: a label, then two or more numbers separated by wide gaps.
_LABEL = r"(?:\S+ ){0,20}?[^\s$]*[A-Za-z][^\s$]*(?: [^\s$]+){0,8}?"
_POPPLER_ROW = re.compile(rf"\s*({_LABEL})((?:\s\s[\s$]*(?:{_NUMBER}(?: ?%)?|[—–-])){{2,}})\s*")
_POPPLER_LINE = re.compile(r"\s*(?:\S+ ){11,}\S+")


def sample_files(directory: Path, size: int | None, seed: int) -> list[Path]:
    files = sorted(directory.iterdir())
    return sorted(random.Random(seed).sample(files, size)) if size and size < len(files) else files


def time_parser(parse_pages: Callable[[Path], list[str]], files: list[Path]) -> tuple[list[list[str]], str]:
    """Return each file's pages and the formatted throughput, after a warm-up on the smallest file."""
    parse_pages(min(files, key=lambda file: file.stat().st_size))
    started = time.process_time()
    documents = [parse_pages(file) for file in files]
    return documents, f"{sum(map(len, documents)) / (time.process_time() - started):.2f} pages per CPU second"


def parse_with_corpuscle(file: Path) -> list[str]:
    return parse_file(file.read_bytes(), file.name).pages


def parse_without_ocr(file: Path) -> list[str]:
    return parse_file(file.read_bytes(), file.name, ParseContext(Settings(ocr="off"))).pages


def parse_with_liteparse(file: Path) -> list[str]:
    from liteparse import LiteParse

    parser = LiteParse(ocr_enabled=False, output_format="markdown", image_mode="off", quiet=True, num_workers=1)
    return [page.markdown for page in parser.parse(file.read_bytes()).pages]


def score_layout(corpora: Path, options: argparse.Namespace) -> None:
    files = sample_files(corpora / "dpbench/docs", options.sample, options.seed)
    parse_with_corpuscle(
        corpora / "scans-misc/docs/phototest.tif"
    )  # some pages need OCR, whose models load once for each worker
    for parse_pages in (parse_with_corpuscle, parse_without_ocr, *([parse_with_liteparse] if options.peer else [])):
        documents, rate = time_parser(parse_pages, files)
        truths = [(corpora / f"dpbench/truth/{file.stem}.md").read_text() for file in files]
        pages = [score_markdown(truth, "".join(actual)) for truth, actual in zip(truths, documents, strict=True)]
        means = {
            key: round(mean(page[key] for page in pages if key in page), 4)
            for key in ("overall", "text", "tables", "headings")
        }
        print(parse_pages.__name__, means, rate)
    published = defaultdict(list)
    for row in map(json.loads, (corpora / "dpbench/peer-scores.jsonl").read_text().splitlines()):
        if corpora / "dpbench" / row["path"] in files:
            published[row["engine"]].append(row["overall"] or 0)
    print("published", {engine: round(mean(values), 4) for engine, values in published.items()})


def _extract_numbers(text: str) -> tuple[str, ...]:
    return tuple(number.rstrip(",") for number in re.findall(r"\d[\d,]*(?:\.\d+)?", text))


def _extract_letters(text: str) -> str:
    return re.sub(r"[^a-z]", "", text.replace("<br>", "").lower())


def check_table_rows(layout_text: str, markdown: str) -> Iterator[tuple[str, bool]]:
    """Yield each numeric row in `layout_text`, and whether a table row has its label and one cell per number."""
    table_rows = [line.split("|") for line in markdown.split("\n") if line.startswith("|")]
    parsed_rows = [
        (_extract_letters("".join(row)), [numbers for cell in row if (numbers := _extract_numbers(cell))])
        for row in table_rows
    ]
    for line in layout_text.split("\n"):
        if (row := _POPPLER_ROW.fullmatch(line)) and len(
            numbers := [(number,) for number in _extract_numbers(row[2])]
        ) >= 2:
            label = _extract_letters(row[1])
            yield line, any(label in text and cells[-len(numbers) :] == numbers for text, cells in parsed_rows)


def check_prose_lines(layout_text: str, markdown: str) -> Iterator[bool]:
    """Yield whether each prose line in `layout_text` occurs unsplit in `markdown`."""
    cells = "|".join(map(_extract_letters, markdown.split("|")))
    return (_extract_letters(line) in cells for line in layout_text.split("\n") if _POPPLER_LINE.fullmatch(line))


def score_table_rows(corpora: Path, options: argparse.Namespace) -> None:
    files = sample_files(corpora / "financebench/docs", options.sample, options.seed)
    layout_texts = [
        subprocess.check_output(["pdftotext", "-q", "-layout", file, "-"], text=True).split("\f") for file in files
    ]
    for parse_pages in (parse_with_corpuscle, parse_with_liteparse) if options.peer else (parse_with_corpuscle,):
        documents, rate = time_parser(parse_pages, files)
        pages = [
            page for page_lists in zip(layout_texts, documents, strict=True) for page in zip(*page_lists, strict=False)
        ]
        intact = [verdict for page in pages for _, verdict in check_table_rows(*page)]
        lines = [verdict for page in pages for verdict in check_prose_lines(*page)]
        print(
            f"{parse_pages.__name__}: {mean(intact):.4f} of {len(intact):,} rows intact; "
            f"{mean(lines):.4f} of {len(lines):,} lines of prose; {rate}"
        )


def split_words(text: str) -> list[str]:
    """Return words of two or more characters: the ground truth splits letter-spaced titles into single letters."""
    return re.findall(r"[^\W_]{2,}", re.sub(r"(?<=\w)-\n(?=[a-z])", "", text).lower())


@functools.cache
def _load_rapidocr() -> Callable:
    import rapidocr

    models = Path(rapidocr.__path__[0]) / "models"
    settings = {"Global.use_cls": False, "Global.log_level": "error", "EngineConfig.openvino.inference_num_threads": 1}
    for part in ("Det", "Cls", "Rec"):
        settings[f"{part}.engine_type"] = rapidocr.EngineType.OPENVINO
        settings[f"{part}.model_path"] = str(next(models.glob(f"*_{part.lower()}_*")))
    return rapidocr.RapidOCR(params=settings)


def parse_with_rapidocr(file: Path) -> list[str]:
    return ["\n".join(_load_rapidocr()(Image.open(file).convert("RGB")).txts or ())]


def score_ocr(corpora: Path, options: argparse.Namespace) -> None:
    for name in ("scans-books", "scans-misc"):
        files = sample_files(corpora / name / "docs", options.sample, options.seed)
        truths = [
            split_words((corpora / name / f"truth/{file.stem}.txt").read_text(errors="replace")) for file in files
        ]
        for parse_pages in (parse_with_corpuscle, parse_with_rapidocr) if options.peer else (parse_with_corpuscle,):
            documents, rate = time_parser(parse_pages, files)
            pairs = [(truth, split_words("\n".join(pages))) for truth, pages in zip(truths, documents, strict=True)]
            total = sum(map(len, truths))
            recall = sum((Counter(truth) & Counter(actual)).total() for truth, actual in pairs) / total
            ordered_recall = sum(LCSseq.similarity(*pair) for pair in pairs) / total
            print(
                f"{name} {parse_pages.__name__}: {len(files)} pages, recall {recall:.4f}, "
                f"in order {ordered_recall:.4f}; {rate}"
            )


def check_format_coverage(corpora: Path, options: argparse.Namespace) -> None:
    def iter_statuses(data: bytes, path: str, format: str | None) -> Iterator[str]:
        parsed = parse_file(data, path, ParseContext(), format)
        for member in parsed.members:
            if isinstance(member.data, bytes):
                yield from iter_statuses(member.data, f"{path}/{member.name}", member.format)
            else:
                print(f"  {member.data.status} {path}/{member.name}: {member.data.reason}")
                yield member.data.status.value
        if parsed.reason:
            print(f"  {parsed.status} {path}: {parsed.reason}")
        yield parsed.status.value

    with tempfile.TemporaryDirectory() as mailbox, tarfile.open(corpora / "enron-mailbox/docs.tar.gz") as archive:
        archive.extractall(mailbox, filter="data")
        for name, directory in (("formats", corpora / "formats/docs"), ("enron-mailbox", Path(mailbox))):
            files = [file for file in sorted(directory.rglob("*")) if file.is_file()]
            started = time.process_time()
            status_counts = Counter(
                status
                for file in files
                for status in iter_statuses(file.read_bytes(), str(file.relative_to(directory)), None)
            )
            print(
                f"{name}: {len(files):,} files; with members {dict(status_counts)}; "
                f"{time.process_time() - started:.1f} CPU s"
            )


if __name__ == "__main__":
    parts = {"layout": score_layout, "rows": score_table_rows, "ocr": score_ocr, "coverage": check_format_coverage}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora", type=Path)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--sample", type=int, help="score only this many files, drawn at random")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--peer", action="store_true", help="also run the underlying library directly")
    arguments = parser.parse_args()
    parts[arguments.part](arguments.corpora, arguments)
