import json

import numpy as np
import pytest
import torch

from ftpipe.cli.main import main
from ftpipe.hardware.memory import release_memory
from tests.backends.loaded import assert_same, gradients_of, load
from tests.support import chat_rows, tiny_model, write_rows


@pytest.mark.needs("cuda", "bf16")
def test_running_out_of_memory_halves_the_budget(runs, tmp_path, capsys):
    model = tiny_model(tmp_path / "wide", intermediate_size=16384)
    common = f"model.name={model}", "device.precision=fp32", "train.batch_size=48", "train.max_steps=2", "until=train"
    roomy = runs.on_card(*common, "cache=roomy", "output=a")
    release_memory()
    cap = (torch.cuda.memory_reserved() + (100 << 20)) / torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction(cap)
    try:
        tight = runs.on_card(*common, "device.max_tokens=100000", "cache=tight", "output=b")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "Out of memory. Trying again" in capsys.readouterr().err
    assert tight.losses == pytest.approx(roomy.losses, rel=1e-4)


@pytest.mark.needs("cuda", "bf16")
@pytest.mark.shows("device.offload_activations")
def test_offloaded_activations_leave_the_card_and_give_the_same_gradients(tmp_path):
    model = tiny_model(tmp_path / "deep", num_hidden_layers=5, hidden_size=64)
    rows, found, held = [(np.arange(513) % 300, np.ones(513, bool))], [], []
    for offloads in (False, True):
        backend = load(model, device=("cuda", "bf16"), gradient_checkpointing=True, offload_activations=offloads)
        for block in (backend.model.model.layers[1], backend.model.model.layers[-1]):
            block.register_forward_pre_hook(lambda *_: held.append(torch.cuda.memory_allocated()))
        found.append(gradients_of(backend, rows))
        # Some versions of transformers call the hooks again as they recompute.
        held[2 * len(found) :] = []
    assert_same(found[1], found[0], 1e-2)
    # Each block's input is 512 tokens of 64 numbers in bf16.
    assert held[1] - held[0] >= 3 * 512 * 64 * 2 and held[3] - held[2] < 512 * 64 * 2


@pytest.mark.thorough
def test_plans_estimate_covers_the_peak(runs, card, tmp_path, capsys, record_property):
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 4}
    model = tiny_model(tmp_path / "larger", **sizes, initializer_range=0.02)
    write_rows(runs.pipeline.data, chat_rows(200))
    settings = f"model.name={model}", "train.batch_size=64", "train.max_steps=2", "train.lr=1e-4", "until=train"
    assert main(["plan", "--json", *runs.overrides(*settings)]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert (plan["device"], plan["precision"], plan["device_is_here"]) == (card.kind, card.precision, True)
    api = getattr(torch, card.kind)
    assert (
        plan["memory"]["available"] == pytest.approx(api.mem_get_info()[1], rel=0.05) and plan["time"]["seconds"] >= 0
    )
    release_memory()
    api.reset_peak_memory_stats()
    held = api.memory_allocated()
    peak = runs.on_card(*settings).metrics[-1]["peak_memory"] - held
    # Torch does not count the driver's share, and so small a vocabulary needs none of the 2 GiB for logits.
    estimate = plan["memory"]["peak"] - plan["memory"]["parts"]["runtime"] - (2 << 30)
    record_property("figure", f"estimate {estimate / 1e6:.0f} MB, measured {peak / 1e6:.0f} MB")
    # The estimate is fitted to CUDA. No Gaudi has been measured, so there it is meant to err on the high side.
    assert 0.7 * peak <= estimate <= (1.6 if card.kind == "cuda" else 2.5) * peak


def test_a_card_that_is_not_there_is_refused(runs):
    result = runs.pipeline.command(*runs.overrides("device.cards=[63]"), fresh=True)
    assert result.returncode == 2 and "Traceback" not in result.stderr
    assert "device.cards" in result.stderr
