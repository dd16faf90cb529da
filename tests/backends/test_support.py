"""docs/hardware.md's table, and the refusals behind it."""

import re
from itertools import product
from typing import get_args

import pytest

from ftpipe.config.compose import compose
from ftpipe.config.hydra_app import HydraApp
from ftpipe.config.schema import SETTINGS
from ftpipe.hardware.devices import Cuda, DeviceInfo, Mlx
from ftpipe.hardware.selection import Device
from ftpipe.pipeline.errors import InputError
from tests.support import ROOT


def choices(key):
    return [choice for choice in get_args(SETTINGS[key].type) if choice != "auto"]


def test_the_table_has_every_combination_and_refuses_what_validation_refuses():
    rows = re.findall(
        r"^\| (\w+) \| (\w+) \| (\S+) \| (\S+) \| (\S+) \|$", (ROOT / "docs/hardware.md").read_text(), re.M
    )
    precisions, app = rows[0][2:], HydraApp()
    table = {(*row[:2], name): cell for row in rows[1:] for name, cell in zip(precisions, row[2:], strict=True)}
    assert set(table) == set(product(*map(choices, ["device.kind", "method.name", "device.precision"])))
    for (device, method, precision), cell in table.items():
        overrides = [f"device={device}", f"method={method}", f"device.precision={precision}"]
        if cell == "refused":
            with pytest.raises(InputError, match="not supported"):
                compose(app, overrides)
        else:
            assert cell in ("real", "simulated") and compose(app, overrides).config.device.kind == device


def test_a_recipe_for_one_device_loses_what_another_has_no_use_for():
    composed = compose(HydraApp(), ["+recipe=llama_qlora", "device=mlx"])
    assert any("method.double_quant" in note for note in composed.notes)
    with pytest.raises(InputError, match=r"device\.compile .* no effect"):
        compose(HydraApp(), ["device=mlx", "device.compile=true"])


def test_auto_says_what_it_picked_and_is_checked_like_a_named_device(pipeline, capsys, monkeypatch):
    monkeypatch.setattr(Cuda, "find", lambda self: DeviceInfo(obstacle="this machine has no NVIDIA driver"))
    pipeline.run("device=auto", "until=train")
    assert "device=auto picked cpu: this machine has no NVIDIA driver." in capsys.readouterr().err
    monkeypatch.setattr(Mlx, "is_expected", lambda self: True)
    with pytest.raises(InputError, match="osft is not supported on MLX"):
        pipeline.run("device=auto", "method=osft")


def test_a_run_on_one_card_of_several_says_how_to_use_them_all(pipeline, capsys, monkeypatch):
    monkeypatch.setattr("ftpipe.runs.context.choose_device", lambda *_, **__: Device("cpu", "fp32", 4))
    monkeypatch.setattr("ftpipe.stages.banner.ACCELERATORS", {"cpu": Cuda()})
    pipeline.run("until=train")
    assert "one of 4 CUDA GPUs. To use them all, add engine=ddp" in capsys.readouterr().err
