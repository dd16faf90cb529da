"""Exports are checked at the positions that training reached."""

import json

import pytest

from ftpipe.data import probe_rows
from ftpipe.exporters.merged import MergedFormat
from ftpipe.pipeline.errors import FtpipeError
from tests.support import chat_rows, tiny_model, write_rows

SHORT = "data.eval_rows=0", "train.shuffle=false", "train.max_steps=1", "export.formats=[adapter,merged]"


@pytest.fixture
def pipeline(pipeline):
    """The third of the four rows that train is over 600 tokens long."""
    rows = chat_rows(4)
    rows[2]["question"] += "qzx" * 200
    write_rows(pipeline.data, rows)
    return pipeline


def farthest_position(run):
    return max(row.get("first_position", 0) + row["positions"][-1] for row in run.record["tokens"]["probe"])


def assert_all_exact(run):
    assert [each["check"]["kl"] < 1e-6 for each in run.record["exports"].values()] == [True, True]


def test_an_export_that_is_wrong_only_on_long_rows_fails(pipeline, monkeypatch, tmp_path):
    model, write = f"model.name={tiny_model(tmp_path / 'mistral', 'mistral', sliding_window=None)}", MergedFormat.write

    def with_a_window(self, trained, path, reporter):
        write(self, trained, path, reporter)
        config = json.loads((path / "config.json").read_text())
        (path / "config.json").write_text(json.dumps({**config, "sliding_window": 256}))

    with monkeypatch.context() as patch, pytest.raises(FtpipeError, match="merged export failed its check"):
        patch.setattr(MergedFormat, "write", with_a_window)
        pipeline.run(model, *SHORT)
    run = pipeline.run(model, *SHORT)
    assert 600 < run.record["tokens"]["longest"] - 4 < farthest_position(run)
    assert_all_exact(run)


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        # Its positions are learnt, so a row that began at another would have other logits.
        ("gpt2", {}),
        # Its encoding changes with a batch's longest row.
        (
            "llama",
            {
                "max_position_embeddings": 1024,
                "rope_parameters": {
                    "rope_type": "longrope",
                    "rope_theta": 1e4,
                    "original_max_position_embeddings": 128,
                    "short_factor": [1.0] * 4,
                    "long_factor": [8.0] * 4,
                },
            },
        ),
    ],
)
def test_of_a_very_long_row_the_end_is_checked_at_its_own_positions(
    pipeline, monkeypatch, tmp_path, architecture, settings
):
    monkeypatch.setattr(probe_rows, "LONGEST_PROBE", 64)
    run = pipeline.run(f"model.name={tiny_model(tmp_path / 'model', architecture, **settings)}", *SHORT)
    assert len(run.record["tokens"]["probe"][1]["ids"]) == 64 and farthest_position(run) > 600
    assert_all_exact(run)


def test_llama_cpp_is_asked_about_a_long_row(pipeline, llama_cpp, monkeypatch):
    monkeypatch.setattr(probe_rows, "LONGEST_PROBE", 560)
    run = pipeline.run(*SHORT[:3], "export.formats=[gguf]", "export.quantization=f16")
    assert farthest_position(run) > 600 and run.record["exports"]["gguf"]["check"]["status"] == "passed"
