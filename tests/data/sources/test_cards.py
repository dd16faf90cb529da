"""Datasets are read as `datasets.load_dataset` reads them, whatever their card asks for."""

import hashlib
import io
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

from ftpipe.pipeline.digests import digest_of
from tests.data.reading import read, refusal, sources

pytestmark = pytest.mark.usefixtures("workspace")

LABELS = [
    {"name": "text", "dtype": "string"},
    {"name": "label", "dtype": {"class_label": {"names": {"0": "negative", "1": "positive"}}}},
]
PROSE = "One.\nTwo é.\n\nThree.\nFour.\n\n\n\nFive."
TABLE = "question,answer\nq1,a1\nq2,a2\n"


def parquet(**columns):
    pq.write_table(pa.table(columns), sink := io.BytesIO())
    return sink.getvalue()


def dataset(file, content, features=None, **options):
    Path("set").mkdir(exist_ok=True)
    Path("set", file).write_bytes(content if isinstance(content, bytes) else content.encode())
    card = {"configs": [{"config_name": "default", "data_files": file, **options}]}
    card |= {"dataset_info": {"features": features}} if features else {}
    Path("set/README.md").write_text(f"---\n{yaml.safe_dump(card)}---\n")


def as_datasets_reads(split="train"):
    from datasets import ClassLabel, load_dataset

    rows = load_dataset(str(Path("set").resolve()), split=split, cache_dir="datasets-cache")
    spell = {name: kind.int2str if isinstance(kind, ClassLabel) else str for name, kind in rows.features.items()}
    cells = [tuple(spell[name](value) for name, value in row.items()) for row in rows]
    return [row if row[1:] else row[0] for row in cells]


CASES = {
    "classes in JSON": ("a.jsonl", '{"text": "Good.", "label": 1}\n{"text": "Bad.", "label": 0}\n', LABELS, {}),
    "classes in CSV": ("a.csv", "text,label\nGood.,1\nBad.,negative\n", LABELS, {}),
    "classes in Parquet": ("a.parquet", parquet(text=["Good.", "Bad."], label=[1, 0]), LABELS, {}),
    "lines": ("a.txt", PROSE, None, {}),
    "line breaks": ("a.txt", PROSE, None, {"keep_linebreaks": True}),
    "paragraphs": ("a.txt", PROSE, None, {"sample_by": "paragraph"}),
    "documents": ("a.txt", PROSE, None, {"sample_by": "document"}),
    "encoding": ("a.txt", PROSE.encode("mac_roman"), None, {"encoding": "mac_roman"}),
    "separator": ("a.csv", "question~answer\na, b~c; d\n", None, {"sep": "~"}),
    "names": ("a.csv", "q1;a1\nq2;a2\n", None, {"delimiter": ";", "column_names": ["question", "answer"]}),
    "other names": ("a.csv", TABLE, None, {"header": 0, "names": ["prompt", "completion"]}),
    "skipped rows": ("a.csv", f"user,assistant\n{TABLE}", None, {"skiprows": 1}),
    "no quoting": ("a.tsv", 'question\tanswer\n"Hi\t"x" y\nq\ta\n', None, {"quoting": 3}),
    "field": ("a.json", '{"v": 1, "qa": [{"question": "q", "answer": "a"}], "z": []}', None, {"field": "qa"}),
}


@pytest.mark.parametrize("case", CASES)
def test_a_card_is_followed(case):
    file, content, features, options = CASES[case]
    dataset(file, content, features, **options)
    assert read("set") == read("set", "data.streaming=true", "train.max_steps=1") == as_datasets_reads()


def test_a_range_of_text_files_with_splits_counts_lines():
    Path("set").mkdir()
    for split in ("train", "test"):
        Path(f"set/{split}.txt").write_text("".join(f"{split} {number}\n" for number in range(100)))
    assert read("set", "data.split=train[:10]") == as_datasets_reads("train[:10]")
    assert len(read("set/train.txt")) == 1


def test_folders_of_documents_without_a_card_stay_documents():
    for split in ("train", "test"):
        Path(f"set/{split}").mkdir(parents=True)
        Path(f"set/{split}/a.txt").write_text(PROSE, encoding="utf-8")
    assert read("set") == [PROSE]


@pytest.mark.parametrize("option", [{"comment": "#"}, {"sep": r"\s+"}, {"nrows": 1}])
def test_an_option_that_is_not_followed_is_refused(option):
    dataset("a.csv", TABLE, **option)
    assert f"read with {next(iter(option))}=" in refusal("set")


def test_a_number_that_is_no_class_is_a_broken_row():
    dataset("a.jsonl", '{"text": "Good.", "label": 1}\n{"text": "So so.", "label": 2}\n', LABELS)
    assert "line 2: its label is 2, which is none of the 2 classes" in read("set")[1]


def test_a_card_enters_the_fingerprint_only_if_it_changes_the_rows():
    content = "text;label\nGood.;positive\nBad.;negative\n"
    dataset("a.csv", content, LABELS, sep=";")
    assert sources("data.path=set")[0].digest == digest_of([["csv"], [hashlib.sha256(content.encode()).hexdigest()]])
    for names in (["no", "yes"], ["bad", "good"]):
        labels = [LABELS[0], {"name": "label", "dtype": {"class_label": {"names": names}}}]
        dataset("a.csv", "text,label\nGood.,1\nBad.,0\n", labels)
        assert read("set") == [("Good.", names[1]), ("Bad.", names[0])]
