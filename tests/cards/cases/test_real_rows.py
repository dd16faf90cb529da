"""The main job and the headline recipe on real rows. They need downloads, so `make gpu-check` leaves them out."""

import json
import os
from pathlib import Path

import pytest

import ftpipe
from tests.cards.simulated.catalog import FP32_LIST, LOWER_LIST, simulated_card
from tests.support import Run, tiny_model, write_rows

pytestmark = pytest.mark.real_rows


def test_the_main_job(card, workspace, shared_data):
    data = f"data.path={shared_data}/gsm8k_train.jsonl", f"data.eval_path={shared_data}/gsm8k_test.jsonl"
    short = "data.eval_rows=1 train.max_steps=2 train.batch_size=1 train.lr=5e-4 train.shuffle=false"
    record = ftpipe.run([f"model.name={os.environ['SMOLLM2']}", *data, *short.split()])
    assert (record["training"]["device"], record["precision"]) == (card.kind, card.precision)
    assert record["training"]["fast_paths"] == card.fast_paths
    assert record["eval_loss"]["after"] < record["eval_loss"]["before"] - 0.05
    # By plain peft, in fp32 on the CPU.
    assert record["exports"]["adapter"]["check"]["status"] == "passed"


def headline_run(card, pipeline, *settings):
    """In a process of its own, so that the libraries are imported as they are for users."""
    last = f"device.cards=[{simulated_card().count - 1}]"
    done = pipeline.command("+recipe=llama_qlora", f"device={card.kind}", last, *settings, "output=run")
    assert done.returncode == 0 and "warning" not in done.stderr, done.stderr
    assert card.kind == "cuda" or "GPU" not in done.stderr
    run = Run.of({**json.loads(Path("run/run.json").read_text()), "path": "run"})
    facts = run.record["training"]
    assert (facts["device"], facts["quantization"]) == (card.kind, "nf4, double quantization")
    # So small a model needs no checkpointing.
    assert not facts["gradient_checkpointing"] and facts["fast_paths"] == card.fast_paths
    assert run.record["exports"]["adapter"]["check"]["status"] == "passed"
    return run


@pytest.mark.needs("cuda")
@pytest.mark.shows("device.cards")
def test_the_headline_command(card, pipeline, shared_data, as_users_start):
    own = f"model.name={pipeline.model}", f"data.path={shared_data}/alpaca_en_demo.json"
    headline_run(card, pipeline, *own, "train.max_steps=2", "train.batch_size=2", "data.eval_rows=2")


@pytest.mark.needs("hpu")
@pytest.mark.parametrize("rules", ["ftpipe's lists", "the bridge's defaults"])
def test_the_headline_command_has_the_cpus_losses_on_long_rows(
    card, pipeline, shared_data, as_users_start, monkeypatch, rules
):
    for variable in (LOWER_LIST, FP32_LIST) if rules == "the bridge's defaults" else ():
        monkeypatch.setenv(variable, "")
    rows = json.loads((shared_data / "alpaca_en_demo.json").read_text(encoding="utf-8"))
    write_rows(pipeline.data, [row for row in rows if 1500 < len(row["output"]) < 1700][:5])
    # Larger weights make attention depend on the positions, as a trained model's does. Llama's are stored in bf16 too.
    tiny_model("sharp", hidden_size=64, intermediate_size=128, initializer_range=0.2, dtype="bfloat16")
    own = (
        "model.name=sharp",
        f"data.path={pipeline.data}",
        "data.eval_rows=1",
        "train.max_steps=2",
        "train.batch_size=2",
    )
    run = headline_run(card, pipeline, *own)
    on_cpu = Run.of(ftpipe.run(["+recipe=llama_qlora", *own, "device=cpu", "device.precision=fp32", "until=train"]))
    assert min(line["tokens"] for line in run.metrics) > 2 * 1000 and run.record["precision"] == "bf16"
    assert run.losses == pytest.approx(on_cpu.losses, rel=3e-3)
    assert run.record["eval_loss"] == pytest.approx(on_cpu.record["eval_loss"], rel=3e-3)
    # A random model's loss barely shows wrong positions. They move these norms by 4.5%, and rounding by 0.3%.
    norms = [[line["grad_norm"] for line in each.metrics] for each in (run, on_cpu)]
    assert norms[0] == pytest.approx(norms[1], rel=1e-2)
    assert run.record["training"]["device_checked_up_to"] > 1000
