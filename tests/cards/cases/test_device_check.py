"""The device check on the card: it passes at long positions, and stops a run where the card is made to be wrong."""

import subprocess
import sys

import pytest
import torch
from transformers.activations import SiLUActivation

from ftpipe.inference.device_check import WrongDevice
from tests.families import FAMILIES, family_model
from tests.support import write_rows

ONE_STEP = "data.eval_rows=0", "train.max_steps=1", "train.batch_size=1", "until=train"
POSITIONS = """
import torch, habana_frameworks.torch
with torch.autocast("hpu", torch.bfloat16):
    print((torch.tensor([1001.0], device="hpu") * torch.ones(1, device="hpu")).item())
"""


@pytest.mark.thorough
@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_passes_the_device_check_on_long_rows(runs, tmp_path, name):
    write_rows(runs.pipeline.data, [{"text": "qzx" * 200}])
    run = runs.on_card(f"model.name={family_model(tmp_path / name, name)}", *ONE_STEP)
    assert run.record["training"]["device_checked_up_to"] > 600


def test_a_kernel_that_is_wrong_on_the_card_alone_stops_the_run(runs, monkeypatch):
    def silu(_, inputs):
        return torch.nn.functional.silu(inputs) * (1 if inputs.is_cpu else 0.8)

    monkeypatch.setattr(SiLUActivation, "forward", silu)
    with pytest.raises(WrongDevice, match=r"the output of model\.layers\.0\.mlp at positions"):
        runs.on_card(*ONE_STEP)


@pytest.mark.needs("hpu", "simulated")
def test_gaudis_autocast_rounds_a_position_unless_it_has_ftpipes_lists(as_users_start, monkeypatch):
    with torch.autocast("hpu", torch.bfloat16):
        assert (torch.tensor([1001.0], device="hpu") * torch.ones(1, device="hpu")).item() == 1001
    monkeypatch.setenv("PT_HPU_LAZY_MODE", "0")
    assert float(subprocess.check_output([sys.executable, "-c", POSITIONS], text=True).split()[-1]) == 1000
