"""Whole runs on the card learn what the CPU learns."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
from itertools import product

import pytest
import torch

import ftpipe
from ftpipe.backends.torch.backend import TorchBackend
from ftpipe.cli.main import main
from tests.support import ROOT, tiny_model

METHODS = ["lora", "qlora", "dora", "full", "osft"]
TOLERANCE = {"fp32": 1e-3, "bf16": 1e-2, "fp16": 3e-3}
DPO = "objective=dpo", "data.path=pairs.jsonl"
# A lower scale than the default, which would spend these few steps on finding its level.
SETTINGS_OF = {"fp32": [], "bf16": [], "fp16": ["train.loss_scale=128"]}
ON_ONE_VISIBLE_GPU = """
import pathlib, sys
from ftpipe.backends.torch.process_group import ProcessGroup
from ftpipe.models.library_setup import without_hub_kernels
with without_hub_kernels():
    from tests.backends.loaded import load
    ranks = ProcessGroup()
    ranks.join(None)
    backend = load(pathlib.Path(sys.argv[1]), device=("cuda", "fp32"), engine="zero3", ranks=ranks)
print(backend.engine.weight(min(backend.parameters)).device)
"""


def assert_learns_the_same(run, on_cpu, tolerance=None):
    tolerance = tolerance or TOLERANCE[run.record["precision"]]
    assert run.record["training"]["arithmetic"] == run.record["precision"]
    assert run.losses == pytest.approx(on_cpu.losses, rel=tolerance, abs=3 * tolerance)
    for when, loss in on_cpu.record["eval_loss"].items():
        assert run.record["eval_loss"][when] == (loss and pytest.approx(loss, rel=tolerance, abs=3 * tolerance))
    # The losses of so few steps barely show a wrong gradient, so its norm is compared too.
    norms = [[line["grad_norm"] for line in each.metrics] for each in (run, on_cpu)]
    assert norms[0] == pytest.approx(norms[1], rel=10 * tolerance)


@pytest.mark.parametrize("method", METHODS)
def test_a_method_trains_generates_and_exports_as_auto_picks(runs, card, method):
    formats = "[merged]" if method in ("full", "osft") else "[adapter,merged]"
    run = runs.on_card(f"method={method}", "device=auto", "train.show_answers=1", f"export.formats={formats}")
    assert (run.record["precision"], run.record["training"]["fast_paths"]) == (card.precision, card.fast_paths)
    assert run.record["training"]["quantization"] == ("nf4, double quantization" if method == "qlora" else None)
    # Three steps can teach a model to stop at once, so its answer may be empty.
    (answer,) = run.record["answers"]
    assert answer["before"] and answer["after"] != answer["before"] and "merged" in run.record["exports"]
    assert run.record["training"]["static_shapes"] == (card.kind == "hpu")
    assert all(("loss_scale" in line) == (card.precision == "fp16") for line in run.metrics)
    assert_learns_the_same(run, runs.on_cpu(f"method={method}"))


@pytest.mark.parametrize(
    ("method", "precision"),
    [
        pytest.param(method, precision, marks=[] if (method, precision) == ("lora", "fp32") else [pytest.mark.thorough])
        for method, precision in product(METHODS, TOLERANCE)
    ],
)
def test_a_precision(runs, card, method, precision):
    run = runs.on_card(f"method={method}", f"device.precision={precision}", *SETTINGS_OF[precision], "until=train")
    assert run.record["training"]["fast_paths"] == card.fast_paths
    assert_learns_the_same(run, runs.on_cpu(f"method={method}"))


@pytest.mark.parametrize(
    "loss", ["sigmoid", *(pytest.param(each, marks=pytest.mark.thorough) for each in ("orpo", "simpo"))]
)
def test_dpo(runs, card, loss):
    settings = *DPO, f"objective.loss={loss}", "train.lr=3e-4"
    run = runs.on_card(*settings, f"device.precision={card.precision}", *SETTINGS_OF[card.precision])
    assert run.record["training"]["fast_paths"] == card.fast_paths
    assert_learns_the_same(run, runs.on_cpu(*settings))


@pytest.mark.needs("fp16")
def test_fp16_skips_the_steps_that_overflow(runs):
    scale = "train.loss_scale_start=2147483648", "train.loss_scale_factor=256", "train.max_steps=4"
    run = runs.on_card("device.precision=fp16", *scale, "until=train")
    assert [line["skipped"] for line in run.metrics] == [True, True, False, False]
    assert run.record["eval_loss"]["after"] < run.record["eval_loss"]["before"]


@pytest.mark.needs("cuda")
@pytest.mark.parametrize(
    "optimizer",
    ["paged_adamw_8bit", *(pytest.param(each, marks=pytest.mark.thorough) for each in ("adamw_8bit", "paged_adamw"))],
)
def test_an_optimizer_from_bitsandbytes_trains_and_continues(runs, tmp_path, optimizer):
    # Only a tensor of over 100,000 numbers is paged.
    model = tiny_model(tmp_path / "wide", intermediate_size=4096, num_hidden_layers=1, initializer_range=0.02)
    common = f"model.name={model}", "method=full", "train.lr=3e-4", "train.schedule=constant", "until=train"
    common += "train.adam_beta1=0.8", "train.adam_beta2=0.95", "train.adam_epsilon=1e-6"
    first = runs.on_card(*common, f"train.optimizer={optimizer}", "train.max_steps=2")
    run = runs.on_card(*common, f"train.optimizer={optimizer}", f"train.continue_from={first.path}")
    # A continued run's "before" is the run that it continues.
    assert run.record["eval_loss"]["before"] == pytest.approx(first.record["eval_loss"]["after"], rel=1e-2)
    run.record["eval_loss"]["before"] = first.record["eval_loss"]["before"]
    assert_learns_the_same(run, runs.on_cpu(*common), 1e-2)


@pytest.mark.needs("bf16")
def test_bf16_without_master_weights(runs):
    run = runs.on_card("method=full", "device.master_weights=false", "until=train")
    assert run.record["training"]["weights"] == "bf16"
    assert_learns_the_same(run, runs.on_cpu("method=full"))


@pytest.mark.needs("cuda")
def test_static_shapes(runs):
    run = runs.on_card("device.static_shapes=true", "until=train")
    assert run.record["training"]["static_shapes"]
    assert_learns_the_same(run, runs.on_cpu())


@pytest.mark.needs("hpu")
def test_compiled_blocks(runs, card):
    # One length, since each shape is compiled.
    runs.pipeline.data.write_text("".join(json.dumps({"text": f"{row:03} {'z' * 17}"}) + "\n" for row in range(12)))
    settings = "method=qlora", "data.eval_rows=0", "train.batch_size=2", "until=train"
    run = runs.on_card(*settings, "device.compile=true", "device.max_tokens=32")
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > 0
    assert run.record["training"]["fast_paths"] == [*card.fast_paths, "compiled blocks"]
    assert_learns_the_same(run, runs.on_cpu(*settings))


@pytest.mark.needs("hpu", "simulated")
def test_gaudis_kernel_gets_a_mask_only_for_a_window_and_dropout_seeds_the_card(runs, tmp_path):
    from habana_frameworks.torch import calls

    for seen in (calls["attention"], calls["seeds"]):
        seen.clear()
    runs.on_card("method.dropout=0.001", "until=train")
    assert {tuple(call) for call in calls["attention"]} == {(True, False)} and len(set(calls["seeds"])) == 3
    settings = f"model.name={tiny_model(tmp_path / 'windowed', 'mistral', sliding_window=12)}", "until=train"
    assert_learns_the_same(runs.on_card(*settings, "device.precision=fp32"), runs.on_cpu(*settings), 1e-4)
    assert {tuple(call) for call in calls["attention"]} == {(True, False), (False, True)}


def test_an_interrupted_run_resumes_and_is_evaluated(runs, monkeypatch, capsys):
    settings = "method.dropout=0.2", "device.gradient_checkpointing=true", "train.lr=1e-2"
    unbroken, apply = (
        runs.on_card(*settings, "cache=other", "output=unbroken", "until=train"),
        TorchBackend.apply_gradients,
    )
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(
            TorchBackend, "apply_gradients", lambda *given: signal.raise_signal(signal.SIGINT) or apply(*given)
        )
        runs.on_card(*settings)
    run = runs.on_card(*settings)
    assert run.record["stages"]["train"]["reason"] == "from step 1"
    assert run.losses == pytest.approx(unbroken.losses, rel=1e-3)
    capsys.readouterr()
    assert main(["eval", str(run.path), "--json", "--max-new-tokens", "3"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["tuned"]["loss"] == pytest.approx(run.record["eval_loss"]["after"], rel=1e-3)
    assert len((run.path / result["answers"]).read_text().splitlines()) == 2


@pytest.mark.thorough
@pytest.mark.parametrize(
    "engine",
    ["ddp", "fsdp", *(pytest.param(each, marks=pytest.mark.needs("deepspeed")) for each in ("zero2", "zero3"))],
)
def test_an_engine_on_one_rank(runs, card, engine):
    run = runs.on_card(f"engine={engine}", "engine.processes_per_node=1", "train.show_answers=1")
    assert (run.record["training"]["engine"], run.record["training"]["fast_paths"]) == (engine, card.fast_paths)
    assert_learns_the_same(run, runs.on_cpu())


@pytest.mark.thorough
@pytest.mark.needs("cuda")
@pytest.mark.parametrize("settings", ["method=qlora", "method=full train.optimizer=paged_adamw_8bit"])
def test_bitsandbytes_under_fsdp(runs, card, settings):
    run = runs.on_card(*settings.split(), "engine=fsdp", "engine.processes_per_node=1", "train.save_every=1")
    assert run.record["training"]["fast_paths"] == card.fast_paths
    assert_learns_the_same(run, runs.on_cpu(settings.split()[0]), 1e-2)


@pytest.mark.thorough
@pytest.mark.needs("cuda", "deepspeed")
def test_zero_where_a_scheduler_shows_the_second_rank_of_a_node_one_gpu(runs, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    place = {"RANK": "0", "WORLD_SIZE": "1", "LOCAL_RANK": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    command = [sys.executable, "-c", ON_ONE_VISIBLE_GPU, str(runs.pipeline.model)]
    environment = {**os.environ, **place, "CUDA_VISIBLE_DEVICES": "0"}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.split()[-1] == "cuda:0", done.stderr[-3000:]


@pytest.mark.needs("cuda")
def test_the_card_of_a_qlora_adapter_loads_the_trained_model(runs, card, tmp_path):
    base = tiny_model(tmp_path / "base", hidden_size=64, head_dim=16)
    run = runs.on_card(f"model.name={base}", "method=qlora", "device.precision=fp32", "train.show_answers=0")
    code = re.search(r"```python\n(.*?)```", (run.path / "adapter/README.md").read_text(), re.DOTALL)[1]
    code = code.replace('"."', repr(str(run.path / "adapter"))).replace('"auto"', repr(card.kind))
    exec(code.replace("max_new_tokens=512", "max_new_tokens=4"), names := {})
    with ftpipe.load(str(run.path), [f"device={card.kind}", "device.precision=fp32"]) as model:
        [expected] = model.predict(["Your prompt"], max_new_tokens=4)
    assert names["tokenizer"].decode(names["outputs"][0, names["inputs"]["input_ids"].shape[1] :]) == expected
