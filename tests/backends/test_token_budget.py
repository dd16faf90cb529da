"""What is recomputed and offloaded for a given memory, on the sizes of Llama 3.1 8B."""

import pytest

from ftpipe.backends.job import Setup
from ftpipe.backends.token_budget import Shape, fitting_execution
from ftpipe.hardware.selection import Device
from ftpipe.hardware.settings import DeviceSettings
from ftpipe.methods.settings import MethodSettings
from ftpipe.training.batching.plan import FAST_PATHS
from ftpipe.training.settings import TrainSettings

LLAMA = Shape(32, 4096, 14336, 128256)


def chosen(gigabytes, longest, kind="cuda", **settings):
    device = {"device": Device(kind, "bf16"), "settings": DeviceSettings(**settings)}
    setup = Setup(method=MethodSettings(), train=TrainSettings(), longest=longest, **device)
    return fitting_execution(setup, LLAMA, int(gigabytes * 1e9), FAST_PATHS, True)


def test_less_memory_checkpoints_more_blocks_and_no_more_than_it_must():
    executions = {gigabytes: chosen(gigabytes, 2048) for gigabytes in range(5, 20)}
    blocks = [each.checkpointed_blocks(32) for each in executions.values()]
    assert blocks == sorted(blocks, reverse=True) and blocks[0] > 28 and blocks[-1] == 0 and len(set(blocks)) > 10
    for gigabytes, execution in executions.items():
        assert LLAMA.activation_bytes(2048, "bf16", execution) < gigabytes * 1e9 - (2 << 30)
        assert execution.max_tokens >= 2048 and not execution.offloads_activations


def test_a_row_of_32768_tokens_is_offloaded_and_tiled_to_fit_what_24_gb_leave():
    execution = chosen(16, 32768)
    assert execution.recomputation == (1, True) and execution.tile_tokens < 32768
    assert LLAMA.activation_bytes(32768, "bf16", execution) < 16e9 - (2 << 30)


@pytest.mark.parametrize(
    ("gigabytes", "settings", "expected"),
    [
        (999, {"gradient_checkpointing": True}, (1, False)),
        (999, {"offload_activations": True}, (1, True)),
        (1, {"gradient_checkpointing": False}, (0, False)),
        (1, {"offload_activations": False}, (1, False)),
        (1, {"kind": "cpu"}, (1, False)),
    ],
)
def test_settings_overrule_the_memory(gigabytes, settings, expected):
    assert chosen(gigabytes, 2048, **settings).recomputation == expected
