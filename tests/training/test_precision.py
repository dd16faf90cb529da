"""fp16 with real overflows, the bf16-only mode, and bitsandbytes' optimizers."""

import json
import signal

import pytest
import torch
from safetensors.torch import load_file, save_file

from ftpipe.backends.torch.adamw import Bf16AdamW
from ftpipe.backends.torch.backend import TorchBackend
from ftpipe.backends.torch.devices.base import open_device
from ftpipe.hardware.selection import Device
from ftpipe.hardware.settings import DeviceSettings
from ftpipe.pipeline.errors import FtpipeError, InputError
from tests.support import tiny_model

COMMON = ["data.eval_rows=0", "until=train", "train.lr=1e-2", "train.schedule=constant"]
FP16 = [*COMMON, "device.precision=fp16"]


def scales(run):
    return [(line["loss_scale"], line["skipped"]) for line in run.metrics]


def stored(run, file):
    return load_file(run.path / "checkpoint" / f"{file}.safetensors")


def assert_resumes_exactly(pipeline, monkeypatch, *settings):
    whole = pipeline.run(*settings)
    apply, steps = TorchBackend.apply_gradients, []

    def interrupting(self, lr):
        steps.append(lr)
        if len(steps) == 2:
            signal.raise_signal(signal.SIGTERM)
        return apply(self, lr)

    monkeypatch.setattr(TorchBackend, "apply_gradients", interrupting)
    with pytest.raises(KeyboardInterrupt):
        pipeline.run(*settings, "cache=other", "output=resumed")
    resumed = pipeline.run(*settings, "cache=other", "output=resumed")
    assert resumed.record["stages"]["train"]["status"] == "resumed"
    for name, tensor in stored(whole, "weights").items():
        assert torch.equal(stored(resumed, "weights")[name], tensor), name
    return whole, resumed


@pytest.mark.slow_variants
@pytest.mark.shows("train.loss_scale")
@pytest.mark.parametrize("method", ["lora", "qlora", "dora", "full", "osft"])
@pytest.mark.usefixtures("warm_cache")
def test_each_precision_follows_fp32_and_gradients_are_unscaled_before_clipping(pipeline, method):
    settings = [*COMMON, f"method={method}", "train.max_grad_norm=0.1", "train.lr=1e-3"]
    settings.remove("train.lr=1e-2")
    exact, half = pipeline.run(*settings), pipeline.run(*settings, "device.precision=fp16", "train.loss_scale=512")
    assert half.record["training"]["arithmetic"] == "fp16" and len(half.record["training"]["fast_paths"]) == 4
    assert scales(half) == [(512, False)] * 3
    for figure in ("loss", "grad_norm"):
        assert [line[figure] for line in half.metrics] == pytest.approx([x[figure] for x in exact.metrics], rel=1e-2)
    assert {tensor.dtype for tensor in stored(half, "weights").values()} == {torch.float32}
    assert pipeline.run(*settings, "device.precision=bf16").losses == pytest.approx(exact.losses, rel=2e-2)


@pytest.mark.shows("train.loss_scale_start", "train.loss_scale_factor")
def test_an_overflow_lowers_the_scale_skips_the_step_and_survives_a_resume(pipeline, monkeypatch, capsys):
    settings = [*FP16, f"train.loss_scale_start={2**31}", "train.loss_scale_factor=16", "train.max_steps=8"]
    whole, resumed = assert_resumes_exactly(pipeline, monkeypatch, *settings)
    skipped = whole.record["training"]["skipped_steps"]
    assert 2 < skipped < 7 and scales(resumed) == scales(whole)
    assert scales(whole) == [(2**31 / 16 ** min(step, skipped), step < skipped) for step in range(8)]
    assert whole.metrics[0]["grad_norm"] is None
    assert {int(v) for name, v in stored(whole, "optimizer").items() if name.endswith(".step")} == {8 - skipped}
    assert f"{skipped} of 8 steps overflowed" in capsys.readouterr().err
    json.loads((whole.path / "metrics.jsonl").read_text().splitlines()[0], parse_constant=pytest.fail)


@pytest.mark.shows("train.loss_scale_window", "train.loss_scale_max")
def test_the_scale_doubles_after_clean_steps_up_to_its_limit(pipeline):
    assert pipeline.run(*FP16).metrics[0]["loss_scale"] == 65536
    settings = "train.loss_scale_start=4 train.loss_scale_window=2 train.loss_scale_max=16 train.max_steps=8"
    assert [scale for scale, _ in scales(pipeline.run(*FP16, *settings.split()))] == [4, 4, 8, 8, 16, 16, 16, 16]
    with pytest.raises(InputError, match="must lie between"):
        pipeline.run(*FP16, "train.loss_scale_max=16")


@pytest.mark.shows("train.loss_scale_min", "train.max_skipped_steps")
def test_persistent_overflow_stops_with_advice(pipeline, tmp_path):
    too_large = tiny_model(tmp_path / "large")
    weights = load_file(too_large / "model.safetensors")
    # In the second block, since the device check would stop the run at an overflow in the first.
    weights = {name: each * 2000 if "layers.1." in name else each for name, each in weights.items()}
    save_file(weights, too_large / "model.safetensors", {"format": "pt"})
    settings = [*FP16, f"model.name={too_large}", "train.loss_scale_min=16384"]
    with pytest.raises(FtpipeError, match=r"step 5: fp16 overflowed in 5 steps .* now 16384\..*precision=bf16"):
        pipeline.run(*settings, "train.max_steps=50", "train.max_skipped_steps=4")
    # A run that is too short to reach the limit must not deliver an untrained model either.
    with pytest.raises(FtpipeError, match="step 3: fp16 overflowed"):
        pipeline.run(*settings)


@pytest.mark.slow_variants
@pytest.mark.shows("device.master_weights")
@pytest.mark.parametrize("method", ["lora", "full"])
def test_without_master_weights_all_is_bf16_and_it_learns_alike(pipeline, monkeypatch, method):
    settings = [*COMMON, f"method={method}", "device.precision=bf16", "train.max_steps=5"]
    with_masters = pipeline.run(*settings)
    run, _ = assert_resumes_exactly(pipeline, monkeypatch, *settings, "device.master_weights=false")
    tensors = {**stored(run, "weights"), **stored(run, "optimizer")}
    assert {tensor.dtype for name, tensor in tensors.items() if not name.endswith(".step")} == {torch.bfloat16}
    assert run.losses == pytest.approx(with_masters.losses, rel=2e-2) and run.losses[-1] < run.losses[0] - 0.2


def test_updates_far_below_bf16s_spacing_still_add_up():
    weight = torch.nn.Parameter(torch.ones(4096, dtype=torch.bfloat16))
    cpu = open_device(Device("cpu", "bf16"), DeviceSettings(), 0, saves_memory=False)
    adamw = Bf16AdamW(
        [{"params": [weight], "lr": 1e-4, "weight_decay": 0.0, "betas": (0.9, 0.999), "eps": 1e-8}], 0, cpu
    )
    moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
    adamw.state[weight], weight.grad = {"step": torch.zeros(()), **moments}, torch.ones_like(weight)
    for _ in range(200):
        adamw.step()
    assert 1 - weight.float().mean().item() == pytest.approx(200 * 1e-4, rel=0.05)


@pytest.mark.shows("train.optimizer")
def test_8_bit_adamw_stores_bytes_and_follows_adamw(pipeline, monkeypatch):
    settings = [*COMMON, "method=full", "train.max_steps=5", "train.weight_decay=0.1"]
    usual = pipeline.run(*settings)
    run, _ = assert_resumes_exactly(pipeline, monkeypatch, *settings, "train.optimizer=adamw_8bit")
    assert stored(run, "optimizer")["lm_head.weight.state1"].dtype == torch.uint8
    assert run.losses != usual.losses and run.losses == pytest.approx(usual.losses, rel=1e-2)
    with pytest.raises(InputError, match="no effect on a CPU"):
        pipeline.run("train.optimizer=paged_adamw_8bit")
