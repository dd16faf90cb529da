"""`ftpipe export` on a run folder."""

import shutil

import pytest
import yaml
from transformers import AutoModelForCausalLM

from ftpipe import FtpipeError
from ftpipe.cli.main import main
from ftpipe.pipeline.atomic_files import read_json
from tests.exporters.measuring import loaded, loss_of
from tests.exporters.test_checks import after_writing, lose_the_tuning
from tests.exporters.test_publishing import recipe_in


def test_a_failed_export_is_made_good_without_the_data_or_the_cache(trained, pipeline, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(FtpipeError, match="lost the tuning"):
        after_writing(patch, "merged", lambda folder: lose_the_tuning(folder, pipeline.model))
        trained("export.formats=[merged]", "output=out")
    pipeline.data.unlink()
    shutil.rmtree(pipeline.folder / ".ftpipe")
    merged = pipeline.folder / "out/merged"
    merged.mkdir()
    for name in ("model-00001-of-00002.safetensors", "model.safetensors.index.json", "notes.txt"):
        (merged / name).write_text("earlier")
    assert main(["export", "out"]) == 0
    record = read_json(pipeline.folder / "out/run.json")
    assert (record["status"], record.get("error")) == ("done", None)
    assert loss_of(loaded(AutoModelForCausalLM, merged), merged) == pytest.approx(
        record["eval_loss"]["after"], rel=1e-5
    )
    assert [path.name for path in merged.glob("model*")] == ["model.safetensors"] and (merged / "notes.txt").exists()


def test_a_steps_card_has_the_runs_recipe_and_none_of_its_results(trained):
    run = trained("train.save_every=1", "train.max_steps=2", "train.keep_checkpoints=2")
    for name in ("adapter", "merged"):
        assert main(["export", f"{run.path}@1", f"export.formats=[{name}]"]) == 0
    assert list(read_json(run.path / "step-1/run.json")["exports"]) == ["adapter", "merged"]
    own, of_step = ((run.path / name / "README.md").read_text() for name in ("adapter", "step-1/merged"))
    assert "Held-out loss" in own and "Held-out loss" not in of_step and "weights of step 1" in of_step
    expected = yaml.safe_load(recipe_in(own)) | {"export": {"formats": ["merged"]}}
    assert yaml.safe_load(recipe_in(of_step)) == expected
