"""The MLX implementation of `Backend`: it loads a model, and trains, evaluates and generates with it."""

import gc
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, TypeVar

import mlx.core as mx

from ftpipe.backends.decoding import answers_for, complete, decoding_step
from ftpipe.backends.mlx import device, forward_backward
from ftpipe.backends.mlx.device import DTYPES, Arrays
from ftpipe.backends.mlx.generation import MlxSlots
from ftpipe.backends.mlx.loading import Model
from ftpipe.backends.mlx.methods import described_quantization
from ftpipe.backends.mlx.optimizer import Optimizer, gradient_norm
from ftpipe.backends.mlx.self_check import check_chunked_loss, shifted_positions, trace_slice
from ftpipe.backends.model_job import Job
from ftpipe.backends.self_check import NO_MEMORY
from ftpipe.backends.token_budget import ModelShape, fitting_execution
from ftpipe.data.sequences import Spans
from ftpipe.pipeline.errors import InputError
from ftpipe.training.backend import DeviceProbe, EvalResult, Floats, OutOfMemory, StepResult, Trace
from ftpipe.training.generation_options import Completion, OnAdvance, Prompts, Sampling
from ftpipe.training.objective import SequenceLogProbs
from ftpipe.training.objective_needs import Predictions
from ftpipe.training.step_plan import CHUNKED_LOSS, ExecutionOptions, OnProgress, StepPlan

Result = TypeVar("Result")
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


class MlxBackend:
    can_checkpoint_gradients = True

    def __init__(self, job: Job) -> None:
        self._job = job
        self._loss, self._loss_scale, self._gradients = 0.0, 1.0, Arrays()
        self._log_probs = SequenceLogProbs()
        try:
            self._catching_oom(self._load)
        except OutOfMemory:
            raise InputError(
                f"model.name={job.model_name} does not fit in memory. "
                "These help: method=qlora, device.precision=bf16, a smaller model."
            ) from None
        self.token_rows = self._method.token_rows
        # New references to the same buffers, so that nothing is copied until training replaces the weights.
        starting = self.model.parameters.read() if job.keeps_starting_weights else {}
        self._starting_weights = {name: mx.array(each) for name, each in starting.items()}
        self.execution = self.fit_execution((CHUNKED_LOSS,) if job.settings.fast_paths else ())

    def info(self) -> dict[str, Any]:
        model, sizes = self.model, self.model.sizes()
        weights = next(dtype for dtype, _ in sizes.most_common() if dtype in _DTYPE_NAMES)
        trainable = sum(each.size for each in model.parameters.read().values())
        return {
            "device": "mlx",
            "hardware": device.hardware_name(),
            "weights": _DTYPE_NAMES[weights],
            # Known without computing anything, since MLX is lazy.
            "arithmetic": _DTYPE_NAMES[model.whole(mx.array([[0]])).dtype],
            "quantization": described_quantization(model),
            "parameters": sizes.total() + (trainable if self._job.method.has_adapter else 0),
            "trainable_parameters": trainable,
        }

    def fast_path_key(self) -> list[Any]:
        return [self.execution.gradient_checkpointing, self.token_rows]

    def check_fast_paths(self) -> dict[str, str]:
        try:
            return self._catching_oom(lambda: check_chunked_loss(self.model, self.execution, self._job))
        except OutOfMemory:
            return {CHUNKED_LOSS: NO_MEMORY}

    def trace(self, probe: DeviceProbe) -> Trace:
        return self._catching_oom(lambda: trace_slice(self.model, self.execution, probe))

    def fit_execution(self, fast_paths: tuple[str, ...]) -> ExecutionOptions:
        free = device.free_bytes() - sum(each.nbytes for each in self.model.parameters.read().values())
        return fitting_execution(self._job, ModelShape.of(self.model.architecture.config), free, fast_paths, True)

    def compute_gradients(self, plan: StepPlan, seed: int, on_progress: OnProgress, loss_scale: float = 1.0) -> None:
        self._gradients, self._loss_scale = {}, loss_scale
        self._loss, self._gradients, self._log_probs = self._catching_oom(
            lambda: forward_backward.loss_and_gradients(self.model, plan, seed, on_progress, loss_scale)
        )

    def apply_gradients(self, lr: float) -> StepResult:
        gradients, self._gradients = self._gradients, {}
        norm = gradient_norm(gradients, self._loss_scale)
        if math.isfinite(self._loss) and math.isfinite(norm):
            self._optimizer.step(gradients, self._loss_scale, norm, lr)
        return StepResult(self._loss, norm, self._log_probs)

    def evaluate(self, plan: StepPlan, on_progress: OnProgress) -> EvalResult:
        return self._catching_oom(lambda: forward_backward.evaluate(self.model, plan, on_progress))

    def predictions(
        self, plan: StepPlan, top_k: int, of_reference: bool, on_progress: OnProgress
    ) -> dict[int, Predictions]:
        with self.model.parameters.replaced(self._starting_weights if of_reference else {}):
            return self._catching_oom(lambda: forward_backward.predictions(self.model, plan, top_k, on_progress))

    def check_generation(self, longest: int, has_spans: bool = False) -> str:
        # Only architectures whose generation the tests compare with transformers' are accepted.
        return ""

    def generate(
        self, prompts: Prompts, sampling: Sampling, seeds: Sequence[int], on_advance: OnAdvance
    ) -> list[Completion]:
        answers = answers_for(prompts, sampling, seeds, self.model.context)
        advance = decoding_step(sampling, mx, mx.array, self._job.stop_token_ids, on_advance)
        open_slots = partial(MlxSlots, self.model)
        self._catching_oom(lambda: complete(answers, open_slots, sampling.at_once, advance, mx.array))
        return [each.completion for each in answers]

    def logits(
        self, ids: Sequence[int], positions: Sequence[int], first_position: int = 0, spans: Spans = ()
    ) -> Floats:
        with shifted_positions(self.model, first_position):
            logits = self.model.whole(mx.array([list(ids)]))[0][mx.array(list(positions))]
        return self._catching_oom(lambda: device.to_host(logits))

    def exact_logits(
        self, ids: Sequence[int], positions: Sequence[int], first_position: int = 0, spans: Spans = ()
    ) -> Floats | None:
        with suppress(OutOfMemory), self.model.in_float32():
            return self.logits(ids, positions, first_position)
        return None

    def peak_memory(self) -> int:
        return int(mx.get_peak_memory())

    def save(self, folder: Path, in_background: bool = False) -> None:
        self._optimizer.save(folder)

    def saved(self, folder: Path, wait: bool) -> dict[str, str]:
        return {}

    def restore(self, folder: Path) -> None:
        self._optimizer.restore(folder)

    def save_adapter(self, folder: Path) -> None:
        self._method.save(folder)

    def _load(self) -> None:
        job = self._job
        device.keep_resident()
        self.model = model = Model(job)
        self._method = resolve_name(job.method.build().implementations["mlx"])(model, job)
        # One at a time, so that each stored tensor is dropped as soon as it has been converted.
        for module in (*model.tables().values(), *model.linear_layers().values(), model.trunk):
            mx.eval(module.parameters())
        self._optimizer = Optimizer(model.parameters, job)
        mx.clear_cache()

    def _catching_oom(self, compute: Callable[[], Result]) -> Result:
        try:
            return compute()
        except (RuntimeError, MemoryError) as error:
            if not device.is_out_of_memory(error):
                raise
        # Outside the handler, so that the traceback no longer holds the failed micro-batch's arrays.
        gc.collect()
        mx.clear_cache()
        raise OutOfMemory
