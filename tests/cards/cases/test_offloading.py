"""ZeRO with its optimizer in main memory, which gradients reach some time after the backward pass."""

import pytest
from torch import distributed

from ftpipe.backends.torch.process_group import ProcessGroup
from tests.backends.loaded import load, sequences
from tests.cards.simulated.catalog import simulated_card
from tests.planning import sft_plan


@pytest.fixture
def one_rank(tmp_path, monkeypatch):
    for name, value in {"RANK": "0", "WORLD_SIZE": "1", "LOCAL_RANK": "0"}.items():
        monkeypatch.setenv(name, value)
    group = ProcessGroup()
    group.join(tmp_path / "meeting")
    yield group
    distributed.destroy_process_group()


# One card is enough, since DeepSpeed is slow to import.
@pytest.mark.needs("cuda", "deepspeed", "bf16")
def test_zero_reads_offloaded_gradients_only_once_they_have_arrived(model_folder, one_rank, monkeypatch):
    if simulated_card():
        from tests.cards.simulated.late_copies import delay_copies_to_the_host

        delay_copies_to_the_host(monkeypatch)

    def steps(**options):
        backend, figures = load(model_folder, {"name": "full"}, max_tokens=1000, **options), []
        for rows in (sequences()[:1], sequences()[2:3]):
            backend.compute_gradients(sft_plan(rows, backend.execution), 0, lambda tokens: None)
            figures += backend.apply_gradients(1e-2)[:2]
        backend.engine.close()
        return figures

    expected = steps()
    for name in ("zero2", "zero3"):
        found = steps(device=("cuda", "fp32"), engine=name, offload="optimizer", ranks=one_rank)
        assert found == pytest.approx(expected, rel=1e-3), name
