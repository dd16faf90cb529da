"""The cases in this folder run on whichever card the process has, real or simulated."""

import os
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import pytest

from ftpipe.hardware.selection import choose_device, set_environment
from ftpipe.hardware.settings import DeviceSettings
from ftpipe.models.library_setup import without_hub_kernels
from tests.cards.simulated.catalog import FP32_LIST, LOWER_LIST, simulated_card
from tests.support import Pipeline, chat_rows, pair_rows, tiny_model, write_rows

# Before the cases import torch, which reads these once.
set_environment(DeviceSettings())
DEVICE = choose_device(DeviceSettings(), must_exist=True)
if DEVICE.kind == "hpu":
    DEVICE.type.set_environment(None)
# As in every command. Some cases call a backend directly, and importing them imports bitsandbytes.
_session = ExitStack()
_session.enter_context(without_hub_kernels())


def pytest_unconfigure():
    _session.close()


def pytest_collection_modifyitems(config, items):
    """Leave out what this card cannot have, so that a skip always means that something is missing."""
    lacking = "fp16" if DEVICE.kind == "hpu" else None if DEVICE.precision == "bf16" else "bf16"
    features = {DEVICE.kind, "simulated" if simulated_card() else "real", *{"fp32", "bf16", "fp16"} - {lacking}}
    # A Gaudi needs Intel's fork of DeepSpeed. The usual one computes norms in float64, which the simulation refuses.
    features |= set() if DEVICE.kind == "hpu" and simulated_card() else {"deepspeed"}

    def needs(item):
        named = {each for mark in item.iter_markers("needs") for each in mark.args}
        return named | {item.callspec.params.get("precision", "fp32") if hasattr(item, "callspec") else "fp32"}

    config.hook.pytest_deselected(items=[item for item in items if not needs(item) <= features])
    items[:] = [item for item in items if needs(item) <= features]


@dataclass(frozen=True)
class Card:
    kind: str
    # What `auto` picks.
    precision: str

    @property
    def fast_paths(self):
        if self.kind == "hpu":
            return ["chunked loss", "fused attention"]
        return ["packing", "prefix sharing", "chunked loss", "fused layers"]


@pytest.fixture(scope="session", autouse=True)
def card():
    """The card that `device=auto` finds."""
    assert DEVICE.count, f"These cases need a card, but {DEVICE.reason}."
    from transformers.utils import is_torch_hpu_available

    # On a Gaudi this replaces torch's `compile`, `gather` and `scatter`. Any library may call it at any time.
    assert is_torch_hpu_available() == (DEVICE.kind == "hpu")
    return Card(DEVICE.kind, DEVICE.precision)


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """As wide as a block of 4-bit weights, which some CPUs need to unpack them right."""
    return tiny_model(tmp_path_factory.mktemp("tiny-llama"), hidden_size=64, intermediate_size=128)


@pytest.fixture
def as_users_start(monkeypatch):
    """Take away the variables that ftpipe must set by itself."""
    for name in ("USE_HUB_KERNELS", "LOCAL_KERNELS", "PT_HPU_LAZY_MODE", "PT_HPU_AUTOLOAD", LOWER_LIST, FP32_LIST):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(autouse=True)
def faults():
    """Fails where the simulated card saw a fault, even one that a library or the self-check swallowed."""
    path = Path(os.environ.get("SIMULATED_FAULTS", os.devnull))

    def take():
        """Return the faults so far, for a case that expects some."""
        seen = path.read_text() if path.exists() else ""
        path.write_text("")
        return seen

    yield take
    assert take() == ""


class Runs:
    """The same settings on the card and, as the answer, on the CPU in fp32."""

    def __init__(self, folder, model, card, references):
        self.pipeline, self._card, self._references = Pipeline(folder, model), card, references
        write_rows(self.pipeline.data, chat_rows(14))
        write_rows(folder / "pairs.jsonl", pair_rows(14))

    def overrides(self, *settings):
        on_card = [f"device={self._card.kind}", "device.precision=auto"]
        return self.pipeline.overrides(*_merged("train.lr=3e-3", "data.eval_rows=2", *on_card, *settings))

    def on_card(self, *settings):
        run = self.pipeline.run(*self.overrides(*settings))
        assert (run.record["device"], run.record["training"]["device"]) == (self._card.kind, self._card.kind)
        assert run.record["training"]["device_checked_up_to"] == run.record["tokens"]["longest"]
        for name, export in run.record.get("exports", {}).items():
            assert export["check"]["status"] == "passed", name
        return run

    def on_cpu(self, *settings):
        plain = "device=cpu", "device.precision=fp32", "until=train", f"cache={self._references}"
        return self.pipeline.run(*self.overrides(*settings, *plain))


def _merged(*settings):
    return {line.partition("=")[0]: line for line in settings}.values()


@pytest.fixture(scope="session")
def references(tmp_path_factory):
    """A cache for the CPU's answers. Simulated cards share one."""
    return os.environ.get("CARD_REFERENCES") or tmp_path_factory.mktemp("references")


@pytest.fixture
def runs(card, workspace, model_folder, references):
    return Runs(workspace, model_folder, card, references)
