"""What the torch backend asks of a method. The defaults are those of full fine-tuning."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ftpipe.backends.job import Job
from ftpipe.backends.torch.process_group import ProcessGroup

# Runs a computation on the first rank, and returns its tensors on all of them.
OnFirstRank = Callable[[Callable[[], tuple[Tensor, ...]]], tuple[Tensor, ...]]


class TorchMethod:
    def __init__(self, model: Any, job: Job, added_tokens: list[int]) -> None:
        """Make the loaded model trainable: whatever requires a gradient afterwards is trained."""
        # The tokens whose embedding rows an adapter trains.
        self.token_rows: list[int] = []

    def fill_cache(self, ranks: ProcessGroup | None) -> None:
        """Compute whatever `job.method_cache` lacks. Only the first rank need see that folder."""

    def prepare(self, part: nn.Module, on_first_rank: OnFirstRank) -> None:
        """Change a part of the model once it is on its device, and before an engine shards it."""

    def frozen_state(self) -> dict[str, nn.Parameter]:
        """Return the frozen parameters that a checkpoint must hold too."""
        return {}

    def before_step(self) -> None:
        """Change the unscaled gradients, before they are clipped."""

    def after_step(self) -> None:
        """Change the weights that the optimizer has just updated."""

    def save_adapter(self, folder: Path | None, gather: Callable[[nn.Parameter], Tensor]) -> None:
        """Write a PEFT adapter. Every rank gathers the weights, and only the first is given a folder."""
        raise NotImplementedError


class TorchFrozen(TorchMethod):
    """Freezes every weight.

    The self-check compares gradients, and DeepSpeed needs a parameter to optimize. Both get an offset on the
    embeddings' output, whose gradient passes through the whole model. It stays zero.
    """

    def __init__(self, model: Any, job: Job, added_tokens: list[int]) -> None:
        super().__init__(model.requires_grad_(False), job, added_tokens)
        embeddings = model.get_input_embeddings()
        embeddings.zero_offset = nn.Parameter(torch.zeros(embeddings.weight.shape[1], device=embeddings.weight.device))
        embeddings.register_forward_hook(
            lambda module, _, rows: rows + module.zero_offset.to(rows.dtype) if torch.is_grad_enabled() else rows
        )
