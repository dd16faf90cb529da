"""The families that overflow in fp16, on a device whose usual precision is fp16, as a T4's is."""

import io
import json

import pytest
from safetensors.torch import load_file, save_file

from ftpipe.cli.main import main
from ftpipe.estimate import ResourceEstimate
from ftpipe.hardware import selection
from ftpipe.hardware.devices import Cpu, DeviceInfo
from ftpipe.pipeline.errors import FtpipeError, InputError
from tests.support import chat_rows, tiny_model, write_rows

QUICK = "device.precision=auto", "train.max_steps=1", "data.eval_rows=2", "device.fast_paths=false", "until=train"
PICKED = "device.precision=auto picked fp32 for gemma: Gemma 3 overflows in fp16"


@pytest.fixture(autouse=True)
def without_bf16(monkeypatch):
    monkeypatch.setattr(Cpu, "find", lambda self: DeviceInfo(has_bf16=False, has_fp16=True))


@pytest.fixture
def gemma(workspace):
    return tiny_model(workspace / "gemma", "gemma3_text", head_dim=8)


def as_released(monkeypatch, pipeline, *settings):
    """Train as the releases did that knew of no such families."""
    with monkeypatch.context() as patch:
        patch.setattr(selection, "_OVERFLOW_FP16", {})
        return pipeline.run(*settings)


def test_a_family_is_known_by_its_language_model():
    configs = [{"model_type": each} for each in ("gemma2", "gemma3n_text", "glm4", "gemma", "llama")]
    configs += [{"model_type": "paligemma", "text_config": {"model_type": each}} for each in ("gemma2", "gemma")]
    found = list(map(selection.family_that_overflows_fp16, configs))
    assert found == ["Gemma 2", "Gemma 3n", "GLM-4", None, None, "Gemma 2", None]


def test_auto_trains_plans_and_answers_in_fp32_and_says_why(pipeline, gemma, monkeypatch, capsys):
    weights = load_file(gemma / "model.safetensors")
    # As in the real ones, a norm's weights carry the residual stream past 65,504.
    weights["model.layers.0.post_feedforward_layernorm.weight"] += 5e4
    save_file(weights, gemma / "model.safetensors", {"format": "pt"})
    settings = *QUICK, "model.name=gemma"
    with pytest.raises(FtpipeError, match=r"nan|not finite|overflow"):
        as_released(monkeypatch, pipeline, *settings)
    capsys.readouterr()
    assert main(["plan", *pipeline.overrides(*settings)]) == 0
    planned = capsys.readouterr()
    assert "cpu, fp32" in planned.out and PICKED in planned.err
    run = pipeline.run(*settings)
    assert PICKED in capsys.readouterr().err and run.record["training"]["arithmetic"] == "fp32"
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n"))
    prompts = write_rows(pipeline.folder / "prompts.jsonl", chat_rows(1))
    for command in (["chat", str(run.path)], ["predict", "gemma", f"data.path={prompts}", "--out", "out.jsonl"]):
        assert main([*command, "--max-new-tokens", "2"]) == 0
        assert "Gemma 3 overflows in fp16" in capsys.readouterr().err
    assert pipeline.run("device.precision=fp32", *settings[1:]).executed == []


def test_a_teacher_gets_the_precision_of_its_own_family(pipeline, gemma, capsys):
    run = pipeline.run(*QUICK, "objective=distill", "objective.teacher=gemma")
    assert run.record["precision"] == "fp16" and PICKED in capsys.readouterr().err


@pytest.mark.parametrize("settings", ["model.name=gemma", "objective=distill objective.teacher=gemma"])
def test_training_in_fp16_is_refused_before_any_stage(pipeline, gemma, capsys, settings):
    settings = *settings.split(), "device.precision=fp16"
    with pytest.raises(InputError, match=r"fp16 cannot train with gemma: Gemma 3's .* device.precision=fp32, or auto"):
        pipeline.run(*settings)
    assert "prepare" not in capsys.readouterr().err
    assert main(["plan", *pipeline.overrides(*settings)]) == 2 and "Gemma 3's" in capsys.readouterr().err


def test_plan_suggests_fp16_only_to_the_other_families(pipeline, gemma, capsys, monkeypatch):
    offered = []
    monkeypatch.setattr(
        ResourceEstimate, "shortage", lambda self: offered.append({each.typed for each in self._changes()})
    )
    for model in (pipeline.model, gemma):
        assert main(["plan", *pipeline.overrides(f"model.name={model}")]) == 0
    assert ["device.precision=fp16" in each for each in offered] == [True, False]


@pytest.mark.parametrize("precision", ["auto", "fp16"])
def test_a_released_run_in_fp16_is_not_trained_again_and_still_opens(pipeline, gemma, monkeypatch, capsys, precision):
    settings = f"device.precision={precision}", *QUICK[1:], "model.name=gemma"
    run = as_released(monkeypatch, pipeline, *settings)
    again = pipeline.run(*settings)
    assert (again.path, again.executed, again.record["precision"]) == (run.path, [], "fp16")
    assert "this run was begun in it" in capsys.readouterr().err
    assert main(["eval", str(run.path), "--json", "--max-new-tokens", "2"]) == 0
    evaluated = capsys.readouterr()
    assert json.loads(evaluated.out)["tuned"]["loss"] == pytest.approx(run.record["eval_loss"]["after"], rel=1e-2)
    assert ("picked fp32" if precision == "auto" else "can overflow in fp16") in evaluated.err
    assert main(["export", str(run.path), "export.formats=[merged]"]) == 0
    if precision == "fp16":
        with pytest.raises(InputError, match="fp16 cannot train"):
            pipeline.run(*settings, "seed=1")


def test_dropping_a_typed_precision_is_another_run(pipeline):
    typed = pipeline.run("device.precision=fp32", *QUICK[1:])
    picked = pipeline.run(*QUICK)
    assert (typed.record["precision"], picked.record["precision"]) == ("fp32", "fp16") and picked.path != typed.path
