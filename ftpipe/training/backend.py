"""What the training loop and the stages need from whatever does the arithmetic."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from ftpipe.training.batching.plan import ExecutionOptions, OnProgress, StepPlan
from ftpipe.training.device_probe import DeviceProbe, Floats, Trace
from ftpipe.training.kept_checkpoints import Saver
from ftpipe.training.needs import Predictions
from ftpipe.training.objective import SequenceLogProbs
from ftpipe.training.sampling import Completion, OnAdvance, Prompts, Sampling


class OutOfMemory(Exception):
    """The device ran out of memory. Weights and optimizer are as they were."""


class StepResult(NamedTuple):
    loss: float
    # Before clipping.
    grad_norm: float
    # Empty where the objective is plain cross-entropy.
    log_probs: SequenceLogProbs
    # The load-balancing loss before its weight, where train.router_loss asks for it. It is no part of `loss`.
    router_loss: float | None = None


class EvalResult(NamedTuple):
    loss_sum: float
    log_probs: SequenceLogProbs


class Dealer(Protocol):
    """What a backend with several ranks can do besides."""

    def expect(self, next_plan: Callable[[], StepPlan | None]) -> None:
        """During the next call, wait for this plan and send it to the ranks, so that they have it when it is run."""


class Backend(Saver, Protocol):
    execution: ExecutionOptions
    can_checkpoint_gradients: bool
    # The tokens whose embedding rows an adapter trains.
    token_rows: list[int]

    def info(self) -> dict[str, Any]:
        """Return what was observed: device, hardware, weights, arithmetic, quantization and parameter counts."""

    def fast_path_key(self) -> list[Any]:
        """Return what this backend's self-check depends on, beside the model and the settings."""

    def check_fast_paths(self) -> dict[str, str]:
        """Return the fast paths that disagree with the plain model, each with the reason."""

    def trace(self, probe: DeviceProbe) -> Trace:
        """Run a slice of the untrained model forward and backward, as training would, for the device check."""

    def fit_execution(self, fast_paths: tuple[str, ...]) -> ExecutionOptions:
        """Return the token budget and gradient checkpointing that fit in memory with these fast paths."""

    def compute_gradients(self, plan: StepPlan, seed: int, on_progress: OnProgress, loss_scale: float = 1.0) -> None:
        """Compute the gradients of the step's mean loss, times the scale. `seed` seeds dropout."""

    def apply_gradients(self, lr: float) -> StepResult:
        """Unscale, clip and step. The weights move only if the loss and the gradient's norm are finite."""

    def evaluate(self, plan: StepPlan, on_progress: OnProgress) -> EvalResult: ...

    def predictions(
        self, plan: StepPlan, top_k: int, of_reference: bool, on_progress: OnProgress
    ) -> dict[int, Predictions]:
        """Return those of each example, which is one sequence. The reference has the weights that were loaded."""

    def check_generation(self, longest: int, has_images: bool = False) -> str:
        """Return the reason, if there is one, why sequences of up to this length cannot be generated the fast way."""

    def generate(
        self, prompts: Prompts, sampling: Sampling, seeds: Sequence[int], on_advance: OnAdvance
    ) -> list[Completion]:
        """Return an answer for each prompt and its seed. For several samples, give a prompt several times."""

    def logits(self, ids: Sequence[int], positions: Sequence[int], first_position: int = 0) -> Floats:
        """Return the plain model's logits, a row for each of these places in `ids`, which may hold images."""

    def exact_logits(self, ids: Sequence[int], positions: Sequence[int], first_position: int = 0) -> Floats | None:
        """Return the same as computed in fp32, or None where that cannot be done, as for lack of memory."""

    def peak_memory(self) -> int:
        """Return the most bytes that the device has held so far."""

    def restore(self, folder: Path) -> None: ...

    def save_adapter(self, folder: Path) -> None:
        """Write the adapter in PEFT's format."""
