"""A run whose adapter vLLM would refuse says so."""

import shlex
from pathlib import Path

import pytest
from safetensors import safe_open

from ftpipe.cli.main import main
from tests.exporters.test_exports import base_model_without_chat_tokens

QUICK = "device.fast_paths=false", "train.max_steps=1", "output=my run"


def has_only_lora_matrices(adapter):
    """vLLM's `parse_fine_tuned_lora_name` refuses any other tensor."""
    with safe_open(adapter / "adapter_model.safetensors", "np") as file:
        names = file.keys()
        return all(name.endswith((".lora_A.weight", ".lora_B.weight")) for name in names)


@pytest.mark.parametrize(
    ("setting", "obstacle"),
    [
        ("method=dora", "DoRA"),
        ("method.modules_to_save=[norm]", "modules_to_save"),
        ("method.rank=513", "a rank above 512"),
    ],
)
def test_each_cause_is_named(trained, capsys, setting, obstacle):
    run = trained(*QUICK, setting)
    assert run.record["exports"]["adapter"]["vllm_obstacles"] == [obstacle]
    assert f"vLLM cannot load this adapter, which has {obstacle}." in capsys.readouterr().err
    assert has_only_lora_matrices(run.path / "adapter") == ("rank" in setting)


def test_a_plain_adapter_gets_no_remark(trained, capsys):
    run = trained(*QUICK, "method.rslora=true")
    assert has_only_lora_matrices(run.path / "adapter") and "vLLM" not in capsys.readouterr().err


def test_a_cached_run_says_it_too_and_its_command_writes_merged(trained, tmp_path, capsys):
    base = base_model_without_chat_tokens(tmp_path / "base", tied=True)
    settings = *QUICK, f"model.name={base}", "model.chat_template=chatml"
    assert not has_only_lora_matrices(trained(*settings).path / "adapter")
    capsys.readouterr()
    assert not trained(*settings).executed
    _, advice = capsys.readouterr().err.split("vLLM cannot load this adapter, which has trained token rows.")
    assert main(shlex.split(advice.splitlines()[1])[1:]) == 0
    assert Path("my run/merged/model.safetensors").is_file()
    assert "trained token rows. Serve my run/merged there." in capsys.readouterr().err
