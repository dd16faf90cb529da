"""The `Backend` protocol that torch and MLX implement, and the retrying of steps that run out of memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from ftpipe.data.sequences import Spans
from ftpipe.pipeline.errors import FtpipeError
from ftpipe.pipeline.progress import Reporter
from ftpipe.training.generation_options import Completion, OnAdvance, Prompts, Sampling
from ftpipe.training.micro_batch_planner import plan_step
from ftpipe.training.objective import Example, Objective, SequenceLogProbs
from ftpipe.training.objective_needs import Predictions
from ftpipe.training.prefix_tree import Ids
from ftpipe.training.step_plan import ExecutionOptions, OnProgress, StepPlan

Floats = NDArray[np.float32]
Result = TypeVar("Result")
# In a trace, these stand for the modules before the first block and after the decoder. Families name them differently.
EMBEDDINGS, HEAD = "<embeddings>", "<head>"
# The device check compares tokens in groups of neighbours, so that early positions do not dilute a late fault.
_GROUPS, TOKENS_IN_A_GROUP = 8, 16


@dataclass(frozen=True)
class DeviceProbe:
    """A test input for comparing a device with the CPU: one row of tokens, and the transformer blocks to run."""

    # The last token is only a label.
    ids: Ids
    # The position that the first token is given. It is above zero where the run's rows are longer than this one.
    first_position: int
    # The numbers of the blocks that run. The others pass their input on unchanged.
    blocks: list[int]
    loss_scale: float

    @property
    def length(self) -> int:
        return len(self.ids) - 1

    @property
    def places(self) -> Ids:
        """Return the evenly spaced token positions at which the loss is computed and activations are recorded."""
        return np.unique(np.linspace(0, self.length - 1, _GROUPS * TOKENS_IN_A_GROUP).astype(np.int64))


@dataclass
class Trace:
    """The loss, activations and gradients of one test pass, recorded to compare a device with the CPU."""

    loss: float = 0.0
    # These two have a row for each position in `DeviceProbe.places`. Outputs are in execution order.
    outputs: dict[str, Floats] = field(default_factory=dict)
    input_gradients: dict[str, Floats] = field(default_factory=dict)
    # An even sample of each trainable weight's gradient.
    weight_gradients: dict[str, Floats] = field(default_factory=dict)
    # Each LoRA layer's A matrix times its scale, from which the CPU computes the B matrix's gradient.
    adapters: dict[str, Floats] = field(default_factory=dict)


class OutOfMemory(Exception):
    """The device ran out of memory. The weights and optimizer state are unchanged."""


class StepResult(NamedTuple):
    loss: float
    # The gradient's norm before clipping.
    grad_norm: float
    # Empty where the objective is plain cross-entropy.
    log_probs: SequenceLogProbs
    # The load-balancing loss before its weight, where train.router_loss asks for it. It is no part of `loss`.
    router_loss: float | None = None


class EvalResult(NamedTuple):
    loss_sum: float
    log_probs: SequenceLogProbs


class MultiRankBackend(Protocol):
    """A distributed backend that can send its ranks the next step's micro-batches while the current step runs."""

    def expect(self, next_plan: Callable[[], StepPlan | None]) -> None:
        """Arrange for the next step's micro-batches to be sent to the ranks while the current step computes."""


class Backend(Protocol):
    """A loaded model on its devices, with its optimizer if it trains."""

    execution: ExecutionOptions
    can_checkpoint_gradients: bool
    # The tokens whose embedding rows an adapter trains.
    token_rows: list[int]

    def info(self) -> dict[str, Any]:
        """Describe the loaded model for run.json: device, hardware, dtypes, quantization and parameter counts."""

    def fast_path_key(self) -> list[Any]:
        """Return the backend's properties that can change the result of `check_fast_paths`, for its cache key."""

    def check_fast_paths(self) -> dict[str, str]:
        """Test each speed optimization against the plain model, and return {name: reason} for those that fail."""

    def trace(self, probe: DeviceProbe) -> Trace:
        """Run a few blocks of the untrained model forward and backward, as training would, to compare with the CPU."""

    def fit_execution(self, fast_paths: tuple[str, ...]) -> ExecutionOptions:
        """Choose the tokens per micro-batch and the gradient checkpointing so that a step fits in memory."""

    def compute_gradients(self, plan: StepPlan, seed: int, on_progress: OnProgress, loss_scale: float = 1.0) -> None:
        """Compute the gradients of the step's mean loss times `loss_scale`. `seed` seeds dropout."""

    def apply_gradients(self, lr: float) -> StepResult:
        """Unscale and clip the gradients, and step the optimizer if the loss and the gradient's norm are finite."""

    def evaluate(self, plan: StepPlan, on_progress: OnProgress) -> EvalResult: ...

    def predictions(
        self, plan: StepPlan, top_k: int, of_reference: bool, on_progress: OnProgress
    ) -> dict[int, Predictions]:
        """Return each example's per-token log-probabilities, under the untrained weights if `of_reference` is set."""
        # Each example must have exactly one sequence.

    def check_generation(self, longest: int, has_spans: bool = False) -> str:
        """Test optimized generation on up to `longest` tokens. Return why it fails, or "" if it works."""

    def generate(
        self, prompts: Prompts, sampling: Sampling, seeds: Sequence[int], on_advance: OnAdvance
    ) -> list[Completion]:
        """Return one answer per prompt, using that prompt's seed. Repeat a prompt to get several samples."""

    def logits(
        self, ids: Sequence[int], positions: Sequence[int], first_position: int = 0, spans: Spans = ()
    ) -> Floats:
        """Return the logits at `positions` of `ids`, computed with all speed optimizations off."""

    def exact_logits(
        self, ids: Sequence[int], positions: Sequence[int], first_position: int = 0, spans: Spans = ()
    ) -> Floats | None:
        """Compute the same logits as `logits`, but in fp32. Return None if that fails, as when memory runs out."""

    def peak_memory(self) -> int:
        """Return the most bytes that the device has held so far."""

    def save(self, folder: Path, in_background: bool = False) -> None:
        """Write a checkpoint's tensors. With `in_background`, return as soon as they are copied."""

    def saved(self, folder: Path, wait: bool) -> dict[str, str] | None:
        """Return any file hashes that `save` computed while writing the checkpoint, or None if it is still writing."""

    def restore(self, folder: Path) -> None: ...

    def save_adapter(self, folder: Path) -> None:
        """Write the adapter in PEFT's format."""


class OomRetry:
    """Runs examples on a backend, and retries with smaller micro-batches or more recomputation when out of memory."""

    def __init__(
        self, backend: Backend, reporter: Reporter, *, may_checkpoint: bool, may_offload: bool = False
    ) -> None:
        self.backend = backend
        self._reporter, self._may_checkpoint, self._may_offload = reporter, may_checkpoint, may_offload

    def run(
        self,
        examples: Sequence[Example],
        objective: Objective,
        compute: Callable[[StepPlan], Result],
        ahead: StepPlan | None = None,
    ) -> tuple[StepPlan, Result]:
        """Split the examples into micro-batches and call `compute` on them, retrying when out of memory."""
        while True:
            execution = self.backend.execution
            # A prefetched plan is stale if the execution options have changed since it was made.
            plan = ahead if ahead and ahead.execution == execution else plan_step(examples, objective, execution)
            try:
                return plan, compute(plan)
            except OutOfMemory:
                self.backend.execution = self._smaller(execution, plan)

    def _smaller(self, execution: ExecutionOptions, plan: StepPlan) -> ExecutionOptions:
        if execution.max_tokens > 1 and (plan.peak_tokens > plan.longest or execution.max_tokens > plan.longest):
            budget = max(min(execution.max_tokens, plan.peak_tokens) // 2, 1)
            self._reporter.warn(f"Out of memory. Trying again with device.max_tokens={budget}; results do not change.")
            return replace(execution, max_tokens=budget)
        share, offloads = execution.recomputation
        if self._may_checkpoint and share < 1:
            share = 0.5 if share < 0.5 else 1.0
            self._reporter.warn(
                f"Out of memory. Trying again with gradient checkpointing in {'all' if share == 1 else 'half'} "
                "of the blocks; results do not change."
            )
            return execution.recomputing(share, False)
        if self._may_offload and share and not offloads:
            self._reporter.warn("Out of memory. Trying again with activations in main memory; results do not change.")
            return execution.recomputing(1.0, True)
        checkpointing = "" if execution.gradient_checkpointing else "device.gradient_checkpointing=true, "
        raise FtpipeError(
            f"Out of memory: a single row of {plan.longest + 1:,} tokens does not fit. These help: {checkpointing}"
            "a lower data.max_length, method=qlora, device.precision=bf16, or a smaller model. "
            "A lower train.batch_size does not, since rows are already computed one at a time."
        )
