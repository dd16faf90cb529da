"""`TorchMethod`, the hooks through which a fine-tuning method changes the model. The defaults train every weight."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ftpipe.backends.model_job import Job
from ftpipe.backends.torch.process_group import ProcessGroup


class TorchMethod:
    def __init__(self, model: Any, job: Job, added_tokens: list[int]) -> None:
        """Set up the loaded model for this method. Every parameter that requires a gradient afterwards is trained."""
        # The tokens whose embedding rows an adapter trains.
        self.token_rows: list[int] = []

    def fill_cache(self, ranks: ProcessGroup) -> None:
        """Precompute and cache any files that the fine-tuning method needs, such as OSFT's SVDs."""
        # Only rank 0 needs access to the folder, `job.method_cache`.

    def prepare(self, part: nn.Module, ranks: ProcessGroup) -> None:
        """Modify a block, or the whole model, after it is moved to its device and before the engine shards it."""

    def frozen_state(self) -> dict[str, nn.Parameter]:
        """Return the frozen parameters that checkpoints must store along with the trainable ones."""
        return {}

    def before_step(self) -> None:
        """Hook to modify the gradients after they are unscaled and before they are clipped."""

    def after_step(self) -> None:
        """Hook to modify the weights after the optimizer step."""

    def save_adapter(self, folder: Path | None, gather: Callable[[nn.Parameter], Tensor]) -> None:
        """Save a PEFT adapter. Every rank must gather the weights; `folder` is None on all ranks but rank 0."""
        raise NotImplementedError


class TorchFrozen(TorchMethod):
    """Freezes every weight, and adds one dummy parameter: an offset on the embeddings' output that stays zero.

    DeepSpeed needs a parameter to optimize, and the fast-path self-check needs a gradient to compare. The offset's
    gradient passes through the whole model.
    """

    def __init__(self, model: Any, job: Job, added_tokens: list[int]) -> None:
        super().__init__(model.requires_grad_(False), job, added_tokens)
        embeddings = model.get_input_embeddings()
        embeddings.zero_offset = nn.Parameter(torch.zeros(embeddings.weight.shape[1], device=embeddings.weight.device))
        embeddings.register_forward_hook(
            lambda module, _, rows: rows + module.zero_offset.to(rows.dtype) if torch.is_grad_enabled() else rows
        )
