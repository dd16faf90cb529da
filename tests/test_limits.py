"""Inputs of extreme sizes are read in little memory, or refused before anything is loaded."""

import subprocess
import sys

import openpyxl
import pytest
from PIL import Image

import ftpipe
from ftpipe.cli.main import main
from ftpipe.data.tokenizer import Vocabulary
from tests.support import ROOT

GRPO = "data.path=rows.jsonl objective=grpo objective.rewards=[length]"


@pytest.mark.usefixtures("workspace")
@pytest.mark.parametrize(
    ("command", "limit"),
    [
        ("predict run data.path=rows.jsonl --out o.csv --temperature 1 --samples N", "10,000"),
        ("predict run data.path=rows.jsonl --out o.csv --max-new-tokens N", "1,000,000"),
        ("chat run --max-new-tokens N", "1,000,000"),
        ("eval run --max-new-tokens N", "1,000,000"),
        ("data.path=rows.jsonl eval.max_new_tokens=N", "at most 1000000"),
        (f"{GRPO} objective.samples=N", "at most 1024"),
        (f"{GRPO} objective.max_new_tokens=N", "at most 131072"),
        ("data.path=rows.jsonl train.batch_size=N", "at most 65536"),
        ("data.path=rows.jsonl train.batch_tokens=N", "at most 100000000"),
        ("data.path=rows.jsonl device.threads=N", "at most 1024"),
        ("data.path=rows.jsonl data.workers=N", "at most 1024"),
        ("data.path=rows.jsonl engine=ddp engine.processes_per_node=N", "at most 256"),
    ],
)
def test_a_count_past_its_limit_is_refused_before_any_file_is_looked_for(capsys, command, limit):
    assert main(command.replace("N", "200000000").split()) == 2
    assert limit in capsys.readouterr().err


def printed_under_a_cap(code, megabytes):
    """Run Python code in a process that cannot get more memory than this."""
    if sys.platform != "linux":
        pytest.skip("only Linux holds a process to its cap")
    cap = f"import resource, sys; resource.setrlimit(resource.RLIMIT_DATA, ({megabytes} << 20,) * 2)"
    # NumPy would reserve memory for each core.
    setup = f"{cap}; import os; os.environ['OPENBLAS_NUM_THREADS'] = '1'; sys.path.insert(0, {str(ROOT)!r})"
    done = subprocess.run([sys.executable, "-c", f"{setup}\n{code}"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@pytest.mark.usefixtures("workspace")
def test_a_stray_cell_takes_no_memory():
    book = openpyxl.Workbook()
    for place, text in {"A1": "prompt", "A2": "Why?", "Z1048576": " "}.items():
        book.active[place] = text
    book.save("a.xlsx")
    code = "from ftpipe.data.sources.workbooks import read_sheet; print(read_sheet('a.xlsx', None, ['prompt']).texts)"
    assert printed_under_a_cap(code, 200) == "{0: ['prompt'], 1: ['Why?']}"


@pytest.mark.usefixtures("workspace")
def test_a_large_photo_is_checked_without_holding_its_pixels():
    Image.new("RGB", (11_000, 8000)).save("a.jpg")
    code = "from ftpipe.data.images import size_of; print(size_of(open('a.jpg', 'rb').read(), checks_pixels=True))"
    assert printed_under_a_cap(code, 200) == "(11000, 8000)"


@pytest.mark.parametrize("options", [{"max_new_tokens": 1}, {"choice": ["yes", "no"]}])
def test_only_the_start_of_a_huge_prompt_is_tokenized(workspace, model_folder, monkeypatch, capsys, options):
    lengths, encode = [], Vocabulary.encode

    def counting(*arguments):
        lengths.append(len(encoded := encode(*arguments)))
        return encoded

    monkeypatch.setattr(Vocabulary, "encode", counting)
    with ftpipe.load(model_folder, ["device=cpu"]) as model:
        huge, usual = model.predict(["river stone " * 800_000, "river stone " * 100], **options)
    assert not huge and usual and "1 row with a prompt that fills the model's 4,096" in capsys.readouterr().err
    assert 4096 < max(lengths) < 50_000
