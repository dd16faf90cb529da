"""What the training loop and the stages need from whatever does the arithmetic."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from ftpipe.objectives.dpo import SequenceLogProbs
from ftpipe.training.batching.plan import ExecutionOptions, StepPlan

# Called with each pass's token count once it has run. It may raise, to abandon the step.
OnPass = Callable[[int], None]
OnToken = Callable[[int], None]
# Store.remember: takes a question, the way to answer it, and whether a stored answer still holds.
Remember = Callable[[Any, Callable[[], dict[str, Any]], Callable[[dict[str, Any]], bool]], dict[str, Any]]


class OutOfMemory(Exception):
    """The device ran out of memory. Weights and optimizer are as they were."""


class Backend(Protocol):
    execution: ExecutionOptions
    can_checkpoint_gradients: bool
    # The tokens whose embedding rows an adapter trains.
    token_rows: list[int]

    def info(self) -> dict[str, Any]:
        """As observed: device, hardware, weights, arithmetic, quantization, parameters, trainable_parameters."""

    def check_fast_paths(self, remember: Remember) -> dict[str, str]:
        """Switch off those that disagree with the plain model, and say why."""

    def compute_gradients(self, plan: StepPlan, seed: int, on_pass: OnPass, loss_scale: float = 1.0) -> None:
        """Of the mean loss over the plan's terms, times the scale. `seed` seeds dropout."""

    def apply_gradients(self, lr: float) -> tuple[float, float]:
        """Unscale, clip and step. Returns the loss and the norm before clipping, and steps only if both are finite."""

    def evaluate(self, plan: StepPlan, on_pass: OnPass) -> float:
        """The summed loss."""

    def pair_scores(self) -> SequenceLogProbs:
        """Of the pairs in the plan that last ran."""

    def generate(
        self, prompts: Sequence[Sequence[int]], max_new_tokens: int, on_token: OnToken | None = None
    ) -> list[list[int]]:
        """Greedy answers, each through its stop token if it reached one. `on_token` follows a single prompt's."""

    def logits(self, ids: Sequence[int], positions: Sequence[int]) -> NDArray[np.float32]:
        """The plain model's, a row for each position."""

    def peak_memory(self) -> int:
        """In bytes, on the device, so far."""

    def save(self, folder: Path) -> None:
        """Write a checkpoint's tensors."""

    def restore(self, folder: Path) -> None: ...

    def save_adapter(self, folder: Path) -> None:
        """In PEFT's format."""
