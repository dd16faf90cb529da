"""What is recomputed and offloaded for a given memory, on the sizes of Llama 3.1 8B."""

from types import SimpleNamespace

import numpy as np
import pytest

from ftpipe.backends.model_job import Setup
from ftpipe.backends.token_budget import ModelShape, fitting_execution
from ftpipe.hardware.selection import Device
from ftpipe.hardware.settings import DeviceSettings
from ftpipe.methods.settings import MethodSettings
from ftpipe.objectives.sft import Sft
from ftpipe.pipeline.errors import FtpipeError
from ftpipe.training.backend import OomRetry, OutOfMemory
from ftpipe.training.settings import TrainSettings
from ftpipe.training.step_plan import FAST_PATHS, ExecutionOptions
from tests.planning import examples_of

LLAMA = ModelShape(32, 4096, 14336, 128256, heads=32)


def chosen(gigabytes, longest, kind="cuda", **settings):
    device = {"device": Device(kind, "bf16"), "settings": DeviceSettings(**settings)}
    setup = Setup(method=MethodSettings(), training=TrainSettings(), longest=longest, **device)
    return fitting_execution(setup, LLAMA, int(gigabytes * 1e9), FAST_PATHS, True)


def test_less_memory_checkpoints_more_blocks_and_no_more_than_it_must():
    executions = {gigabytes: chosen(gigabytes, 2048) for gigabytes in range(5, 20)}
    blocks = [each.checkpointed_blocks(32) for each in executions.values()]
    assert blocks == sorted(blocks, reverse=True) and blocks[0] > 28 and blocks[-1] == 0 and len(set(blocks)) > 10
    for gigabytes, execution in executions.items():
        slack = LLAMA.slack_bytes(2048, "bf16", execution)
        assert LLAMA.activation_bytes(2048, "bf16", execution) + slack < gigabytes * 1e9 - (2 << 30)
        assert execution.max_tokens >= 2048 and not execution.offloads_activations


def test_a_row_of_32768_tokens_is_offloaded_and_tiled_to_fit_what_24_gb_leave():
    execution = chosen(16, 32768)
    assert execution.recomputation == (1, True) and execution.tile_tokens < 32768
    assert LLAMA.activation_bytes(32768, "bf16", execution) < 16e9 - (2 << 30)


def test_mlx_counts_heads_times_length_for_each_token():
    # One block's scores for a row of 8,192 tokens are 32 * 8,192 * 8,192 * 2 bytes, or 4.3 GB.
    assert chosen(60, 8192, "cpu").recomputation == chosen(60, 512, "mlx").recomputation == (0, False)
    kept = 32 - chosen(60, 8192, "mlx").checkpointed_blocks(32)
    assert 0 < kept * 4.3 < 60 - 3 * 4.3
    short, long = (chosen(3, longest, "mlx", gradient_checkpointing=True).max_tokens for longest in (256, 2048))
    assert long < 0.75 * short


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


def test_a_row_that_does_not_fit_is_retried_with_ever_less_memory_and_then_refused(recorder):
    backend, tried = SimpleNamespace(execution=ExecutionOptions(1, False, ())), []

    def compute(plan):
        tried.append(plan.execution.recomputation)
        raise OutOfMemory

    retry = OomRetry(backend, recorder, may_checkpoint=True, may_offload=True)
    with pytest.raises(FtpipeError, match="a single row of 9 tokens does not fit"):
        retry.run(examples_of([(np.arange(9), np.ones(9, bool))]), Sft(), compute)
    assert tried == [(0, False), (0.5, False), (1, False), (1, True)]
    assert "activations in main memory" in recorder.warnings[-1]
