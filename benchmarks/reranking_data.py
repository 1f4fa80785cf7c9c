"""Write a reranking data set, made from WikiText-2, as calibration.parquet and evaluation.parquet.

A query is an article's title and one of its headings. It has ten passages, which are the first
words of ten paragraphs of that article. The one that follows the heading has the label 1.
"""

import argparse
import random
import re
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

PASSAGES = 10
PASSAGE_WORDS = 60
HEADING = re.compile(r"((?:= )+)(.+?)(?: =)+")


def articles(text: str) -> dict[str, dict[str, list[str]]]:
    """Return the passages under each heading of each article."""
    found: dict[str, dict[str, list[str]]] = {}
    sections, heading = {}, ""
    for line in map(str.strip, re.sub(r" @(.)@ ", r"\1", text).splitlines()):
        if match := HEADING.fullmatch(line):
            is_title = match[1] == "= "
            heading = "" if is_title else match[2]
            sections = found.setdefault(match[2], {}) if is_title else sections
        elif len(words := line.replace("<unk>", "").split()) >= PASSAGE_WORDS // 2:
            sections.setdefault(heading, []).append(" ".join(words[:PASSAGE_WORDS]))
    return found


def queries(text: str, rng: random.Random) -> Iterator[tuple[str, str, list[str]]]:
    """Yield each query with its relevant passage, and passages from other sections."""
    for title, sections in articles(text).items():
        for heading, passages in sections.items():
            others = [p for other, each in sections.items() if other != heading for p in each]
            if heading and "<unk>" not in title + heading and len(others) >= PASSAGES - 1:
                yield f"{title} {heading.lower()}", passages[0], rng.sample(others, PASSAGES - 1)


def table(text: str, count: int) -> pa.Table:
    rng = random.Random(0)
    rows = []
    for qid, (query, relevant, others) in enumerate(rng.sample(list(queries(text, rng)), count)):
        for passage in rng.sample([relevant, *others], PASSAGES):
            label = int(passage == relevant)
            rows.append({"qid": qid, "query": query, "passage": passage, "label": label})
    return pa.Table.from_pylist(rows)


def write(wikitext: Path, output: Path, count: int = 100) -> None:
    output.mkdir(parents=True, exist_ok=True)
    for split, name in (("valid", "calibration"), ("test", "evaluation")):
        text = (wikitext / f"{split}.txt").read_text(encoding="utf-8")
        pq.write_table(table(text, count), output / f"{name}.parquet")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wikitext", type=Path, help="a folder with valid.txt and test.txt")
    parser.add_argument("output", type=Path, help="the folder to write to")
    parser.add_argument("--queries", type=int, default=100, help="in each of the two files")
    arguments = parser.parse_args()
    write(arguments.wikitext, arguments.output, arguments.queries)
