"""export.precision, and runs that start from a run whose merged model is in another format."""

import shutil
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from ftpipe import InputError
from ftpipe.cli.main import main
from ftpipe.pipeline.atomic_files import files_under, read_json
from tests.exporters.measuring import BOTH, loaded

QUICK = "device.fast_paths=false", "train.max_steps=2"


def contents(folder):
    return {path: path.read_bytes() for path in files_under(Path(folder))}


@pytest.mark.shows("export.precision")
@pytest.mark.parametrize(
    ("of_run", "wanted", "dtype", "limit"),
    [("bf16", "fp32", torch.float32, 0.05), ("fp32", "fp16", torch.float16, 0.01)],
)
def test_merged_is_pefts_fp32_merge_rounded_once(trained, pipeline, of_run, wanted, dtype, limit):
    settings = *QUICK, f"device.precision={of_run}", BOTH
    usual = trained(*settings)
    run = trained(*settings, f"export.precision={wanted}")
    # The adapter, and one merged model for each format.
    assert run.executed == ["export"] and len(list(Path(".ftpipe/export").iterdir())) == 3
    exact = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(pipeline.model), run.path / "adapter")
    rounded = {name: each.to(dtype) for name, each in exact.merge_and_unload().state_dict().items()}
    torch.testing.assert_close(load_file(run.path / "merged/model.safetensors"), rounded)
    assert loaded(AutoModelForCausalLM, run.path / "merged").dtype == dtype
    merged = run.record["exports"]["merged"]
    assert (merged["precision"], merged["check"]["limit"]) == (wanted, limit)
    assert run.record["exports"]["adapter"] == usual.record["exports"]["adapter"]
    assert not trained(*settings).executed


def test_it_leaves_gguf_alone_and_is_dropped_by_a_later_export_without_merged(trained):
    settings = *QUICK, "export.quantization=f16", "output=run"
    trained(*settings, "export.formats=[gguf]")
    usual = Path("run/model.gguf").read_bytes()
    shutil.rmtree(".ftpipe/export")
    trained(*settings, "export.formats=[merged,gguf]", "export.precision=bf16")
    assert Path("run/model.gguf").read_bytes() == usual
    assert main(["export", "run", "export.formats=[gguf]"]) == 0
    with pytest.raises(InputError, match=r"export\.precision .*has no effect.*export\.formats=\[merged\]"):
        trained(*settings, "export.formats=[gguf]", "export.precision=bf16")


def test_a_chained_run_starts_from_the_trained_precision_and_leaves_the_users_merged_alone(trained):
    trained(*QUICK, "output=first")
    usual = trained(*QUICK, "model.name=first", "output=usual")
    assert main(["export", "first", "export.formats=[merged]", "export.precision=bf16"]) == 0
    theirs, record = contents("first/merged"), read_json(Path("first/run.json"))
    assert loaded(AutoModelForCausalLM, "first/merged").dtype == torch.bfloat16
    shutil.rmtree(".ftpipe")

    later = trained(*QUICK, "model.name=first", "output=later")
    assert (later.record["train_key"], later.losses) == (usual.record["train_key"], usual.losses)
    assert contents("first/merged") == theirs and read_json(Path("first/run.json")) == record
    base = read_json(later.path / "adapter/adapter_config.json")["base_model_name_or_path"]
    assert base == "./first/for-chaining/merged"
    assert loaded(AutoModelForCausalLM, base).dtype == torch.float32

    # With nothing else left of the run, the rounded weights are a model with a key of its own.
    for folder in (".ftpipe", "first/checkpoint", "first/for-chaining"):
        shutil.rmtree(folder)
    rounded = trained(*QUICK, "model.name=first", "output=rounded")
    assert rounded.record["train_key"] != usual.record["train_key"] and rounded.losses != usual.losses
    assert contents("first/merged") == theirs
