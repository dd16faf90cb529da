"""Startup checks that a torch model runs, is causal, and gives the same results with each speed optimization."""

import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ftpipe.backends.model_job import Job
from ftpipe.backends.self_check import (
    CRASHED,
    NO_SHARED_STATE,
    PROBE_BUDGET,
    PROBE_LOSS_SCALE,
    WHOLE_PROBE_BUDGET,
    ProbeResult,
    disagreement,
    excess_error,
    fp32_disagreement,
    gradient_sample,
    is_close,
    probe_plan,
    probe_rows,
    window_to_cover,
)
from ftpipe.backends.torch.devices.base import is_out_of_memory
from ftpipe.backends.torch.engines.base import Engine
from ftpipe.backends.torch.forward_backward import LossModel
from ftpipe.backends.torch.packed_layout import CannotPack
from ftpipe.backends.torch.tensor_ops import to_host
from ftpipe.data.sequences import Prompt, Row
from ftpipe.models.experts import may_have_experts
from ftpipe.models.layers import fixed_rope_length
from ftpipe.pipeline.atomic_files import read_json
from ftpipe.pipeline.errors import FtpipeError, InputError, first_line
from ftpipe.training.backend import Floats, OutOfMemory
from ftpipe.training.step_plan import PACKING, PREFIX_SHARING, ExecutionOptions

# Rounding can send a token to another expert, which moves gradients as a fault would. A fault shows on every probe.
_PROBES_WITH_EXPERTS = 4
_SHARED, _LENGTH = 8, 24
# How far earlier logits may move, as a share of how far the later ones do. Only rounding can move them: another
# ending sends other numbers of tokens to each expert, and in 16 bits the rounding can then change a router's choice.
_IN_FP32, _IN_16_BITS, _WITH_ROUTERS = 1e-4, 0.02, 0.3


def obstacle_to_packing(model: Any, longest: int) -> str | None:
    """Return the reason that sequences of up to `longest` tokens cannot be packed, or None if they can."""
    # The self-check's test rows are too short to reveal this problem.
    limit = fixed_rope_length(model.config)
    if limit is not None and longest > limit:
        return "its position encoding depends on the longest row in a micro-batch"
    return None


class _Probe:
    """A few test sequences and the unoptimized model's loss and gradients on them, as a reference."""

    def __init__(self, engine: Engine, execution: ExecutionOptions, job: Job, rows: Row) -> None:
        self._engine, self._execution, self._job, self._rows = engine, execution, job, rows
        self._plain = self._outcome(())

    def objection(self, paths: tuple[str, ...]) -> str | None:
        fast, precision = self._outcome(paths), self._job.device.precision
        if precision == "fp32":
            return disagreement(fast, self._plain, precision)
        if is_close(fast, self._plain):
            return None
        if not (self._exact and (fast_in_fp32 := self._in_float32(paths))):
            return disagreement(fast, self._plain, precision)
        # 16-bit rounding can hide a wrong formula, so both paths are also compared in fp32.
        return fp32_disagreement(fast_in_fp32, self._exact) or excess_error(fast, self._plain, self._exact, precision)

    @cached_property
    def _exact(self) -> ProbeResult | None:
        return self._in_float32(())

    def _in_float32(self, paths: tuple[str, ...]) -> ProbeResult | None:
        """Return the test rows' loss and gradients in fp32, or None if that fails, as when memory runs out."""
        try:
            with self._engine.root.in_float32():
                return self._outcome(paths)
        except (RuntimeError, MemoryError):
            # The other ranks would be waiting inside the forward.
            if self._execution.lockstep:
                raise
            return None

    def _outcome(self, paths: tuple[str, ...]) -> ProbeResult:
        # The plain model takes the short rows in one micro-batch, which is quicker and changes nothing. So does
        # packing without shared prefixes, or no row would have a neighbour to leak into.
        together = not paths or (PACKING in paths and PREFIX_SHARING not in paths)
        cut = replace(self._execution, max_tokens=WHOLE_PROBE_BUDGET if together else PROBE_BUDGET, fast_paths=paths)
        engine, plan = self._engine, probe_plan(self._rows, cut, self._job.objective)
        engine.zero_grad()
        engine.root.configure(cut, training=True)
        loss = engine.run(plan, None, PROBE_LOSS_SCALE)
        gradients = {name: to_host(gradient_sample(engine.gradient(name))) for name in engine.parameters}
        # Ranks in lockstep must reach the same verdict.
        return ProbeResult(engine.ranks.broadcast(loss.item()) if cut.lockstep else loss.item(), gradients)


def check_fast_paths(engine: Engine, execution: ExecutionOptions, job: Job) -> dict[str, str]:
    """Test each enabled speed optimization against the unoptimized model, and return why any of them failed."""
    model, window = engine.root, window_to_cover(engine.root.model.config, job.longest)
    cannot_share = PREFIX_SHARING in execution.fast_paths and not model.mixers.can_share_prefixes
    refused = {PREFIX_SHARING: NO_SHARED_STATE} if cannot_share else {}
    wanted = tuple(path for path in execution.fast_paths if path not in refused)
    has_experts = any("expert" in name for name, _ in model.named_modules())

    @cache
    def probe(number: int) -> _Probe:
        rows = probe_rows(np.roll(job.sample_tokens, 7 * number), window, model.images.probes)
        return _Probe(engine, execution, job, rows)

    def objection(paths: tuple[str, ...]) -> str | None:
        try:
            reason, others = probe(0).objection(paths), range(1, _PROBES_WITH_EXPERTS if has_experts else 1)
            return reason if reason and all(probe(number).objection(paths) for number in others) else None
        except CannotPack as obstacle:
            return str(obstacle)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            if type(error).__module__.startswith(("torch._dynamo", "torch._inductor")):
                raise InputError(
                    f"device.compile failed: {first_line(error)}. It needs a C++ compiler, and Triton on a GPU. "
                    "Install them, or use device.compile=false."
                ) from error
            return f"{CRASHED}{first_line(error)}"

    with _random_adapters(engine), probe_mode(engine):
        # Outside `objection`, since a failure of the plain model must not be blamed on a fast path.
        probe(0)
        if objection(wanted) is None:
            return refused
        for number, path in enumerate(wanted, 1):
            if path in refused:
                continue
            if reason := objection(tuple(other for other in wanted[:number] if other not in refused)):
                refused[path] = reason
                if path == PACKING:
                    refused[PREFIX_SHARING] = reason
        return refused


@contextmanager
def probe_mode(engine: Engine) -> Iterator[None]:
    """Disable dropout for a test, and afterwards clear the gradients and switch all speed optimizations off."""
    dropouts = {module: module.p for module in engine.root.modules() if isinstance(module, nn.Dropout)}
    try:
        engine.zero_grad()
        for module in dropouts:
            module.p = 0.0
        yield
    finally:
        engine.zero_grad()
        engine.root.configure(ExecutionOptions(1, False, ()), training=True)
        for module, rate in dropouts.items():
            module.p = rate


@contextmanager
def _random_adapters(engine: Engine) -> Iterator[None]:
    """Randomize `lora_B` inside the context, since its initial zeros would make `lora_A`'s gradients zero."""
    ups = {name: engine.weight(name).clone() for name in engine.parameters if "lora_B" in name}
    generator = torch.Generator().manual_seed(0)
    try:
        engine.set_weights({name: torch.randn(up.shape, generator=generator) * 0.005 for name, up in ups.items()})
        yield
    finally:
        engine.set_weights(ups)


@contextmanager
def refusing_crashes(job: Job, tried_on: str = "plain text") -> Iterator[None]:
    try:
        yield
    except (FtpipeError, OutOfMemory):
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise
        frame = traceback.extract_tb(error.__traceback__)[-1]
        advice = "Name a text-generation model, or upgrade transformers."
        if job.method.build().quantizes_base:
            advice = "Its code may not take 4-bit weights: try method=lora."
        raise InputError(
            f"model.name={job.model_name} cannot be trained: a trial on {tried_on} fails in "
            f"{Path(frame.filename).name}, with {type(error).__name__}: {first_line(error).rstrip('.')}. {advice}"
        ) from error


def check_causal(logits: Callable[[Sequence[int], Sequence[int]], Floats], job: Job) -> None:
    """Refuse a model whose logits depend on later tokens. Its loss would fall, but it would learn nothing."""
    ids = np.resize(job.sample_tokens, _LENGTH).tolist()
    other = [*ids[:_SHARED], *(token - 1 if token else 1 for token in ids[_SHARED:])]
    usual, changed = logits(ids, range(_LENGTH)), logits(other, range(_LENGTH))
    is_exact = job.device.precision == "fp32" and job.device.uses_main_memory
    has_experts = may_have_experts(read_json(job.model_folder / "config.json") or {})
    share = _IN_FP32 if is_exact else _WITH_ROUTERS if has_experts else _IN_16_BITS
    moved = _distances(usual, changed)
    limit = share * np.median(moved[_SHARED:])
    if not (moved[:_SHARED].max() if is_exact else np.median(moved[:_SHARED])) > limit:
        return
    if _distances(usual, logits(ids, range(_LENGTH))).max() > limit:
        raise InputError(
            f"model.name={job.model_name} gives other logits each time for the same tokens, so no export could be "
            "checked against it. Fix the seed in its config.json, if it has one, or name another model."
        )
    raise InputError(
        f"model.name={job.model_name} is not causal: later tokens change earlier logits, so it would see its own "
        "labels. Name a decoder. An encoder that was trained as one says so in its config.json, as with is_decoder."
    )


def check_images(model: LossModel, run_plain: Callable[[Callable[[], Tensor]], Tensor], job: Job) -> None:
    """Refuse a vision model that gives different logits for precomputed image features than for the image's pixels."""
    tokens = np.resize(job.sample_tokens, _SHARED)
    prompt = model.images.pixels.probes[0].between(tokens, tokens).as_prompt()

    def last_logits(inputs_of: Callable[[Prompt], dict[str, Any]]) -> Floats:
        return to_host(run_plain(lambda: model.model(**inputs_of(prompt), use_cache=False).logits)[0, -_SHARED:])

    ours, plain = last_logits(model.images.alone), last_logits(model.images.plain)
    tolerance = _IN_FP32 * 10 if job.device.precision == "fp32" else _IN_16_BITS
    if not _distances(ours, plain).mean() <= tolerance * _distances(plain, np.roll(plain, 1, 0)).mean():
        raise InputError(
            f"model.name={job.model_name} cannot be given images: it gives other logits for an image's features "
            "than for its pixels. Upgrade transformers, or name another model."
        )


def untrained_layers(engine: Engine, execution: ExecutionOptions, job: Job) -> list[str]:
    """Run one test forward and backward pass, and return the LoRA layers that get no gradient."""
    plain = replace(execution, max_tokens=WHOLE_PROBE_BUDGET, fast_paths=())
    plan = probe_plan(probe_rows(job.sample_tokens, 0, engine.root.images.gradient_probes), plain, job.objective)
    try:
        engine.root.configure(plain, training=True)
        try:
            engine.run(plan, None, PROBE_LOSS_SCALE)
        except RuntimeError as error:
            # torch refuses a backward that would reach nothing.
            if "does not require grad" not in str(error) or not job.method.has_adapter:
                raise
        is_reached = {name: bool(engine.gradient(name).any()) for name in engine.parameters if ".lora_B." in name}
    finally:
        engine.zero_grad()
    idle = [name.partition(".lora_B.")[0] for name, reached in is_reached.items() if not reached]
    # So few tokens need not reach every expert.
    idle = [name for name in idle if "expert" not in name]
    if idle and len(idle) == len(is_reached):
        raise InputError(
            f"No adapted layer of model.name={job.model_name} gets a gradient from text, such as {idle[0]}. "
            "Name other layers in method.targets, or use method=full."
        )
    return idle


def _distances(first: Floats, second: Floats) -> Floats:
    """Return the L2 distance between two sets of logits at each position, ignoring infinite logits."""
    with np.errstate(invalid="ignore"):
        return np.asarray(np.linalg.norm(np.nan_to_num(first - second, posinf=0, neginf=0), axis=-1))
