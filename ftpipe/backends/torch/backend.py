"""The PyTorch implementation of `Backend`: it loads a model, and trains, evaluates and generates with it."""

import math
import os
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, TypeVar

import torch
from peft.tuners.lora import LoraLayer, ParamWrapper
from torch import Tensor

from ftpipe.backends.model_job import Job, may_offload_activations
from ftpipe.backends.self_check import NO_MEMORY, window_to_cover
from ftpipe.backends.token_budget import ModelShape, fitting_execution
from ftpipe.backends.torch import self_check
from ftpipe.backends.torch.activation_recorder import shifted_positions, trace_slice
from ftpipe.backends.torch.devices.base import is_out_of_memory, open_device
from ftpipe.backends.torch.engines.base import Engine
from ftpipe.backends.torch.forward_backward import LossModel
from ftpipe.backends.torch.generation.generator import Generator
from ftpipe.backends.torch.loading import load_base
from ftpipe.backends.torch.loss import PredictionReader
from ftpipe.backends.torch.methods.base import TorchMethod
from ftpipe.backends.torch.nf4_quantization import four_bit_state
from ftpipe.backends.torch.process_group import ProcessGroup
from ftpipe.backends.torch.tensor_ops import DTYPES, StartingWeights, full_shape
from ftpipe.data.sequences import Prompt, Spans
from ftpipe.hardware.memory import release_memory
from ftpipe.models.experts import Experts
from ftpipe.models.layers import logits_at, text_modules
from ftpipe.models.loading import explain_model_failures
from ftpipe.pipeline.errors import FtpipeError, InputError
from ftpipe.pipeline.seeded_shuffle import seed_from
from ftpipe.training.backend import DeviceProbe, EvalResult, Floats, OutOfMemory, StepResult, Trace
from ftpipe.training.generation_options import Advance, Completion, OnAdvance, Prompts, Sampling, shares_of
from ftpipe.training.objective_needs import Predictions
from ftpipe.training.step_plan import (
    CHUNKED_LOSS,
    COMPILED_BLOCKS,
    FAST_PATHS,
    FUSED_ATTENTION,
    PACKING,
    PREFIX_SHARING,
    ExecutionOptions,
    OnProgress,
    StepPlan,
)

Key = TypeVar("Key")
Result = TypeVar("Result")
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


class TorchBackend:
    """Trains, evaluates and generates with one rank's torch model, combining results across ranks."""

    def __init__(self, job: Job, ranks: ProcessGroup | None = None) -> None:
        self._job, self._ranks = job, ranks or ProcessGroup()
        self._hardware = open_device(job.device, job.settings, self._ranks.local_rank, job.engine.needs_lockstep)
        self._device = self._hardware.device
        self.model, added = load_base(job, self._hardware)
        self.can_checkpoint_gradients: bool = self.model.supports_gradient_checkpointing
        for key in ("gradient_checkpointing", "offload_activations"):
            if getattr(job.settings, key) is True and not self.can_checkpoint_gradients:
                raise InputError(f"This model has no gradient checkpointing. Use device.{key}=false.")
        with explain_model_failures(job.model_name):
            method_class: type[TorchMethod] = resolve_name(job.method.build().implementations["torch"])
            self._method = method_class(self.model, job, added)
            self._method.fill_cache(self._ranks)
            self._loss_model = LossModel(self.model, job, self._hardware)
            self.engine = self._open_engine()
        self._generator = Generator(self.engine)
        self.token_rows = self._method.token_rows
        self.parameters = self.engine.parameters
        self._starting_weights = StartingWeights(self.parameters.values() if job.keeps_starting_weights else ())
        self._loss, self._loss_scale = torch.zeros(()), 1.0
        self.fit_execution(self._fast_paths_to_try())
        self._has_tried_images = False
        self._try_images_once(job.has_images)
        self._idle_layers = self._check_trainable() if job.trains else []

    def info(self) -> dict[str, Any]:
        peaks = self._ranks.all_gather(self._hardware.peak_bytes())
        return {
            **_observed_info(self.model, self._device, self._loss_model.autocast()),
            **self._loss_model.images.info(),
            "hardware": self._hardware.name(),
            "layers_without_gradient": self._idle_layers,
            "flash_attention": bool(self._loss_model.flash_sizes) and PACKING in self.execution.fast_paths,
            "flash_linear_attention": self._loss_model.mixers.uses_fla and PACKING in self.execution.fast_paths,
            "refused_kernels": self._hardware.refused_kernels,
            **({"peak_memory_by_rank": peaks} if self._job.engine.is_distributed else {}),
        }

    def peak_memory(self) -> int:
        return max(self._ranks.all_gather(self._hardware.peak_bytes()))

    def fast_path_key(self) -> list[Any]:
        execution, job = self.execution, self._job
        window = window_to_cover(self.model.config, job.longest)
        limits = window, self_check.obstacle_to_packing(self.model, job.longest)
        paths = execution.fast_paths, self._loss_model.mixers.uses_fla
        return [*limits, *paths, execution.gradient_checkpointing, self.token_rows, job.engine.name, job.has_images]

    def check_fast_paths(self) -> dict[str, str]:
        job, wanted, refused = self._job, self.execution.fast_paths, {}
        if PACKING in wanted and (obstacle := self_check.obstacle_to_packing(self.model, job.longest)):
            refused = dict.fromkeys((PACKING, PREFIX_SHARING), obstacle)
        tried = replace(self.execution, fast_paths=tuple(path for path in wanted if path not in refused))
        try:
            refused |= self._catching_oom(lambda: self_check.check_fast_paths(self.engine, tried, job))
        except OutOfMemory:
            refused |= dict.fromkeys(tried.fast_paths, NO_MEMORY)
        return self._merged(refused)

    def trace(self, probe: DeviceProbe) -> Trace:
        return self._catching_oom(lambda: trace_slice(self.engine, self.execution, probe))

    def fit_execution(self, fast_paths: tuple[str, ...]) -> ExecutionOptions:
        # DDP has allocated its gradients already.
        waiting = [each for each in self.parameters.values() if each.grad is None]
        gradients = sum(full_shape(each).numel() * each.element_size() for each in waiting)
        if self._job.engine.needs_lockstep:
            gradients //= self._ranks.size
        shape, free = ModelShape.of(self.model.config.to_dict()), self.engine.free_bytes() - gradients
        own = fitting_execution(self._job, shape, free, fast_paths, self.can_checkpoint_gradients)
        # All ranks take the most cautious of their choices.
        choices = self._ranks.all_gather(own)
        thriftiest, budget = max(choices, key=lambda each: each.recomputation), min(each.max_tokens for each in choices)
        self.execution: ExecutionOptions = replace(thriftiest, max_tokens=budget, ranks=len(choices))
        return self.execution

    def compute_gradients(self, plan: StepPlan, seed: int, on_progress: OnProgress, loss_scale: float = 1.0) -> None:
        def run(on_progress: OnProgress) -> Tensor:
            if self._job.method.dropout:
                self._hardware.seed(seed_from(seed, self._ranks.rank) if self._ranks.rank else seed)
            return self._run(plan, on_progress, loss_scale, training=True)

        self._generator.forget_weights()
        self.engine.zero_grad()
        weight, routers = self._job.train.router_loss, self._loss_model.router_loss
        weight = routers.own_weight if weight == "model" else weight
        with routers.recording() if weight else nullcontext():
            if weight:
                # A first pass counts the tokens that each expert gets.
                with torch.no_grad():
                    run(lambda _: on_progress(0.0))
                routers.finish_counting(weight * loss_scale, self._ranks)
            self._loss, self._loss_scale = run(on_progress), loss_scale

    def apply_gradients(self, lr: float) -> StepResult:
        loss, grad_norm = self.engine.unscale_gradients(self._loss, self._loss_scale)
        log_probs = self._merged(self._loss_model.sequence_log_probs())
        if math.isfinite(loss) and math.isfinite(grad_norm):
            limit = self._job.train.max_grad_norm
            self.engine.step(lr, limit / (grad_norm + 1e-6) if 0 < limit < grad_norm else 1.0)
        self.engine.zero_grad()
        return StepResult(loss, grad_norm, log_probs, self._loss_model.router_loss.value)

    @torch.no_grad()
    def evaluate(self, plan: StepPlan, on_progress: OnProgress) -> EvalResult:
        own = self._run(plan, on_progress, 1.0, training=False).item() * plan.normalizer
        return EvalResult(sum(self._ranks.all_gather(own)), self._merged(self._loss_model.sequence_log_probs()))

    @torch.no_grad()
    def predictions(
        self, plan: StepPlan, top_k: int, of_reference: bool, on_progress: OnProgress
    ) -> dict[int, Predictions]:
        reader = self._loss_model.reader = PredictionReader(top_k)
        try:
            with self._starting_weights.in_place() if of_reference else nullcontext():
                self._run(plan, on_progress, 1.0, training=False)
        finally:
            self._loss_model.reader = None
        return self._merged(reader.found)

    def check_generation(self, longest: int, has_spans: bool = False) -> str:
        self._try_images_once(has_spans)
        return self._catching_oom(lambda: self._generator.strategy_for(longest, has_spans))[1]

    def generate(
        self, prompts: Prompts, sampling: Sampling, seeds: Sequence[int], on_advance: OnAdvance
    ) -> list[Completion]:
        share = shares_of(prompts, self._ranks.size)[self._ranks.rank]
        own_prompts, own_seeds = [prompts[at] for at in share], [seeds[at] for at in share]
        longest, has_spans = max(map(len, prompts)) + sampling.longest, any(each.spans for each in prompts)
        strategy, _ = self._catching_oom(lambda: self._generator.strategy_for(longest, has_spans))

        def report(advance: Advance) -> None:
            on_advance(advance._replace(finished=advance.finished * len(prompts) // len(own_prompts)))

        own = self._catching_oom(lambda: self._generator.generate(own_prompts, sampling, own_seeds, report, strategy))
        found = self._merged(dict(zip(share, own, strict=True)))
        return [found[at] for at in range(len(prompts))]

    def logits(
        self, ids: Sequence[int], positions: Sequence[int], first_position: int = 0, spans: Spans = ()
    ) -> Floats:
        inputs = self._loss_model.images.plain(Prompt.of(ids, spans))
        places = torch.tensor(positions, device=self._device)
        with shifted_positions(self.model, first_position):
            return self._run_plain(lambda: logits_at(self.model, inputs, places)[0]).float().cpu().numpy()

    def exact_logits(
        self, ids: Sequence[int], positions: Sequence[int], first_position: int = 0, spans: Spans = ()
    ) -> Floats | None:
        try:
            with self._loss_model.in_float32(has_backward=False):
                return self.logits(ids, positions, first_position, spans)
        except (OutOfMemory, RuntimeError):
            # The other ranks would be waiting inside the forward.
            if self.execution.lockstep:
                raise
            return None

    def save(self, folder: Path, in_background: bool = False) -> None:
        self.engine.save(folder, in_background)

    def saved(self, folder: Path, wait: bool) -> dict[str, str] | None:
        return self.engine.checkpoint_io.saved(wait)

    def restore(self, folder: Path) -> None:
        self._generator.forget_weights()
        self.engine.restore(folder)

    def save_adapter(self, folder: Path) -> None:
        names = {id(each): name for name, each in self.parameters.items()}
        own_folder = None if self._ranks.rank else folder
        self._method.save_adapter(own_folder, lambda each: self.engine.weight(names[id(each)]))

    def _open_engine(self) -> Engine:
        job = self._job
        if job.engine.uses_deepspeed:
            os.environ["DS_ACCELERATOR"] = job.device.kind
            # DeepSpeed builds its extensions with ninja, which is beside python even outside an environment.
            os.environ["PATH"] += os.pathsep + str(Path(sys.executable).parent)
        kind: type[Engine] = resolve_name(job.engine.type.implementation) if job.engine.is_distributed else Engine
        return kind(self._loss_model, self._method, job, self._hardware, self._ranks)

    def _check_trainable(self) -> list[str]:
        """Check that the model runs and is causal, and return the LoRA layers that get no gradient from text."""
        job = self._job
        # Running out of memory is left for the training loop to handle.
        with suppress(OutOfMemory), self_check.refusing_crashes(job):
            self_check.check_causal(self.logits, job)
            return self._catching_oom(lambda: self_check.untrained_layers(self.engine, self.execution, job))
        return []

    def _try_images_once(self, has_images: bool) -> None:
        if has_images and not self._has_tried_images:
            self._has_tried_images = True
            with suppress(OutOfMemory), self_check.refusing_crashes(self._job, "an image"):
                self_check.check_images(self._loss_model, self._run_plain, self._job)

    def _run(self, plan: StepPlan, on_progress: OnProgress, loss_scale: float, *, training: bool) -> Tensor:
        self.execution = plan.execution
        run = self.engine.run_step if torch.is_grad_enabled() else self.engine.run
        self._loss_model.configure(plan.execution, training=training)
        return self._catching_oom(lambda: run(plan, on_progress, loss_scale))

    def _merged(self, own: dict[Key, Result]) -> dict[Key, Result]:
        """Gather a dict from every rank and return their union."""
        return {key: value for each in self._ranks.all_gather(own) for key, value in each.items()}

    def _run_plain(self, compute: Callable[[], Tensor]) -> Tensor:
        self._loss_model.configure(replace(self.execution, fast_paths=()), training=False)
        with torch.no_grad(), self._loss_model.autocast():
            return self._catching_oom(lambda: self.engine.with_weights(compute))

    def _fast_paths_to_try(self) -> tuple[str, ...]:
        settings = self._job.settings
        if not settings.fast_paths:
            return ()
        if not self._job.has_static_shapes:
            return FAST_PATHS
        attention = self._hardware.fused_attention
        wanted = {CHUNKED_LOSS: True, FUSED_ATTENTION: attention, COMPILED_BLOCKS: settings.compile}
        return tuple(path for path, is_wanted in wanted.items() if is_wanted)

    def _catching_oom(self, compute: Callable[[], Result]) -> Result:
        """Run `compute`. If any rank runs out of memory, free what it allocated and raise OutOfMemory on all ranks."""
        results = []
        try:
            results.append(compute())
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        if self.execution.lockstep and not results:
            job, (share, offloads) = self._job, self.execution.recomputation
            advice = " or device.gradient_checkpointing=true" if share < 1 else ""
            if share == 1 and not offloads and may_offload_activations(job.settings, job.device):
                advice = " or device.offload_activations=true"
            raise FtpipeError(
                f"Out of memory. Under engine={job.engine.name} a step cannot be retried: run again with "
                f"device.max_tokens={self.execution.max_tokens // 2}{advice}, "
                "which continues from the last checkpoint."
            )
        if all(self._ranks.all_gather(bool(results))):
            return results[0]
        # Outside the handler, so that the traceback no longer holds the failed micro-batch's tensors.
        self.engine.zero_grad()
        self._generator.forget_weights()
        release_memory()
        raise OutOfMemory


def _observed_info(model: Any, device: torch.device, autocast: AbstractContextManager[Any]) -> dict[str, Any]:
    """Describe the loaded model's actual dtypes, quantization and adapters, for the startup banner and run.json."""
    # peft keeps the frozen original of a module that is trained in full.
    parameters = [each for name, each in model.named_parameters() if ".original_module." not in name]
    states = [state for each in parameters if (state := four_bit_state(each))]
    sizes: Counter[torch.dtype] = Counter()
    for each in parameters:
        if each.is_floating_point() and not four_bit_state(each):
            sizes[each.dtype] += full_shape(each).numel()
    weights = sizes.most_common(1)[0][0]
    with autocast:
        sample = torch.ones(1, 1, dtype=weights, device=device)
        arithmetic = (sample @ sample).dtype
    is_nested = any(state.nested for state in states)
    quantization = states[0].quant_type + (", double quantization" if is_nested else "") if states else None
    in_4_bits = sum(state.shape.numel() for state in states)
    return {
        "device": sample.device.type,
        "weights": _DTYPE_NAMES.get(weights, str(weights)),
        "arithmetic": _DTYPE_NAMES.get(arithmetic, str(arithmetic)),
        "quantization": quantization,
        "parameters": sizes.total() + in_4_bits,
        "four_bit_parameters": in_4_bits,
        "trainable_parameters": sum(full_shape(each).numel() for each in parameters if each.requires_grad),
        **_adapters(model),
    }


def _adapters(model: Any) -> dict[str, Any]:
    """Summarize which layers, transformer blocks and MoE experts have LoRA adapters."""
    adapted = {name: module for name, module in text_modules(model).items() if isinstance(module, LoraLayer)}
    if not adapted:
        return {}
    experts = Experts.of(model)
    routed = {name for name, module in adapted.items() if isinstance(module, ParamWrapper) or name in experts.layers}
    blocks = {next(int(part) for part in name.split(".") if part.isdigit()) for name in adapted}
    info: dict[str, Any] = {
        "adapted_layers": list(dict.fromkeys(name.rpartition(".")[2] for name in adapted if name not in routed)),
        "adapted_blocks": sorted(blocks),
    }
    if not experts.active:
        return info
    adapters, stacks = [adapted[name] for name in routed], [model.get_parameter(name) for name in experts.stacks]
    return info | {
        "expert_ranks": sorted({each.r["default"] for each in adapters}),
        "adapted_stacks": sorted({each.parameter_name for each in adapters if isinstance(each, ParamWrapper)}),
        "stacks_train_in_full": any(each.requires_grad for each in stacks),
        "stacks_in_4_bits": any(map(four_bit_state, stacks)),
    }
