"""Checks the reference graph against the links of linked-docs and the named references of acquisition."""

import argparse
import json
import re
from collections import Counter
from pathlib import Path

import pypdfium2

from benchmarks.search_quality import open_dataset


def check_linked_docs(corpora, work_directory):
    view = open_dataset(corpora, work_directory, "linked-docs", vectors=False)
    actual_targets = {(item.path, item.href): item.target for item in view.links(all=True).items if item.kind == "link"}
    expected_links = [json.loads(line) for line in (corpora / "linked-docs/links.jsonl").read_text().splitlines()]
    for link in expected_links:
        link["target"] = link["target"] and f"/{link['target']}"
    mismatches = [
        (link, actual_target)
        for link in expected_links
        if (actual_target := actual_targets.get((f"/{link['path']}", link["href"]), "not found")) != link["target"]
    ]
    correct_count = len(expected_links) - len(mismatches)
    print(
        f"linked-docs: {correct_count:,} of {len(expected_links):,} links as labelled "
        f"({correct_count / len(expected_links):.2%})"
    )
    for link, actual_target in mismatches:
        print(f"  {link['path']}: {link['href']} is labelled {link['target']}; got {actual_target}")


def check_acquisition(corpora, work_directory):
    """Check named references against a second PDF parser: "Document: X" refers to the file titled X in that deal."""
    view = open_dataset(corpora, work_directory, "acquisition", vectors=False)
    references = view.links(all=True).items
    reference_pairs = {
        (item.path, target) for item in references for target in [item.target, *item.candidates] if target
    }
    cross_deal_count = sum(Path(path).parent != Path(target).parent for path, target in reference_pairs)
    print(f"acquisition: {dict(Counter(item.state for item in references))}, {cross_deal_count} across deals")
    directory = corpora / "acquisition"
    texts = {
        f"/{file.relative_to(directory)}": "\n".join(
            page.get_textpage().get_text_range() for page in pypdfium2.PdfDocument(file)
        )
        for file in sorted(directory.rglob("*.pdf"))
    }
    titles = {path: re.escape(text.splitlines()[0].strip()).replace(r"\ ", r"\s+") for path, text in texts.items()}
    expected_pairs = {
        (path, target)
        for path, text in texts.items()
        for target, title in titles.items()
        if target != path and Path(path).parent == Path(target).parent and re.search(rf"(?i)Document:\s+{title}", text)
    }
    missed_pairs = expected_pairs - {(item.path, item.target) for item in references}
    print(
        f"  {len(expected_pairs) - len(missed_pairs)} of {len(expected_pairs)} pairs of a file and one that it names "
        f"are resolved",
        *sorted(missed_pairs),
        sep="\n  ",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora", type=Path)
    parser.add_argument("work", type=Path, help="the directory that caches the ingested sets")
    arguments = parser.parse_args()
    check_linked_docs(arguments.corpora, arguments.work)
    check_acquisition(arguments.corpora, arguments.work)


if __name__ == "__main__":
    main()
