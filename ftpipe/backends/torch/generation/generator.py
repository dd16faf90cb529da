"""One rank's generator. It takes the fastest way of generating that agrees with the plain model."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList

from ftpipe.backends.generation.sampler import Answer
from ftpipe.backends.generation.scheduler import Advancing, answers_for, complete, picker_for, reporting
from ftpipe.backends.job import Job
from ftpipe.backends.self_check import window_to_cover, with_image
from ftpipe.backends.torch.devices.base import Product, TorchDevice, is_out_of_memory
from ftpipe.backends.torch.engines.base import Engine
from ftpipe.backends.torch.generation.inference_layers import LeanLayers
from ftpipe.backends.torch.generation.slots import SlotModel, TorchSlots
from ftpipe.backends.torch.layout import PackedLayout
from ftpipe.backends.torch.loss_model import LossModel
from ftpipe.backends.torch.mixers.packing import replaceable_attention, token_mixers
from ftpipe.backends.torch.process_group import ProcessGroup
from ftpipe.backends.torch.self_check import obstacle_to_packing
from ftpipe.backends.torch.tensors import to_device
from ftpipe.data.sequences import Prompt, TokenSequence
from ftpipe.pipeline.errors import FtpipeError, first_line
from ftpipe.training.backend import Floats
from ftpipe.training.prefix_tree import MIN_SHARED_TOKENS, Ids
from ftpipe.training.sampling import Completion, OnAdvance, Prompts, Sampling
from ftpipe.training.step_plan import FUSED_LAYERS, PACKING

# Relative differences of logits. A wrong mask or position is off by 5% and more. So can 16-bit rounding be, and then
# both sides are computed again in fp32.
_IN_FP32, _WITH_ROUNDING = 1e-3, 0.01
# A batch that does not refill waits for its longest answer.
_PLAIN_BATCH = 16


@dataclass(frozen=True)
class _Way:
    has_slots: bool
    has_lean_layers: bool
    # These concern transformers' `generate`. Some families' caches fail, and some take padding for tokens.
    may_pad: bool = True
    uses_cache: bool = True


_FAST_WAYS = _Way(True, True), _Way(True, False), _Way(False, True)
_PLAIN_WAYS = _Way(False, False), _Way(False, False, may_pad=False)
_LAST_RESORT = _Way(False, False, may_pad=False, uses_cache=False)


class Generator:
    def __init__(
        self, root: LossModel, engine: Engine, job: Job, hardware: TorchDevice, ranks: ProcessGroup | None
    ) -> None:
        self._root, self._engine, self._job, self._hardware, self._ranks = root, engine, job, hardware, ranks
        self._model, self._to_array = root.model, partial(to_device, device=hardware.device)
        self._verdicts: dict[tuple[int, bool], tuple[_Way, str]] = {}
        self._lean: dict[torch.dtype, LeanLayers] = {}

    def forget_weights(self) -> None:
        """Let go of all that was derived from the weights, before they change or their memory is needed."""
        self._lean.clear()

    def generate(
        self, prompts: Prompts, sampling: Sampling, seeds: Sequence[int], on_advance: OnAdvance, way: _Way
    ) -> list[Completion]:
        context = getattr(self._model.config.get_text_config(), "max_position_embeddings", None)
        answers = answers_for(prompts, sampling, seeds, context)
        picker = picker_for(sampling, torch, self._to_array, self._job.stop_token_ids)
        is_alone = obstacle_to_packing(self._model, max((len(each.prompt) + each.limit for each in answers), default=0))
        with self._engine.keeping_weights_gathered(self._free_bytes):
            self._complete(answers, reporting(picker, on_advance), way, 1 if is_alone else sampling.at_once)
        return [each.completion for each in answers]

    def way_for(self, longest: int, has_images: bool = False) -> tuple[_Way, str]:
        """Return how to generate sequences of up to so many tokens, and any reason why that is not in slots."""
        if (case := (window_to_cover(self._model.config, longest), has_images)) not in self._verdicts:
            self._verdicts[case] = self._first_that_agrees(*case)
        way, reason = self._verdicts[case]
        obstacle = obstacle_to_packing(self._model, longest)
        return (replace(way, has_slots=False), obstacle) if obstacle else (way, reason)

    def _first_that_agrees(self, window: int, has_images: bool) -> tuple[_Way, str]:
        job, images = self._job, self._root.images.pixels.probes if has_images else ()
        probe = Probe(job.sample_tokens, window, job.stop_token_ids, images)
        expected: dict[bool, Floats] = {}

        def error(way: _Way, in_fp32: bool) -> float:
            with self._root.in_float32(has_backward=False) if in_fp32 else nullcontext():
                if in_fp32 not in expected:
                    expected[in_fp32] = probe.expected(self._plain_logits)
                self._complete(probe.answers(), probe.advance, way, _PLAIN_BATCH)
            own = probe.error(expected[in_fp32])
            return float(np.max(self._ranks.all_gather(own))) if self._ranks else own

        def objection(way: _Way) -> str:
            is_exact = job.device.precision == "fp32" and not job.settings.tf32
            try:
                found = error(way, False)
                if not found <= (limit := _IN_FP32 if is_exact else _WITH_ROUNDING) and job.device.precision != "fp32":
                    found = error(way, True)
            except Exception as failure:
                if is_out_of_memory(failure) or isinstance(failure, FtpipeError | OSError):
                    raise
                return f"it failed on a probe: {first_line(failure)}"
            return "" if found <= limit else f"its logits on a probe differ from the plain model's by {found:.1%}"

        reason = "" if self._has_slots or not job.settings.fast_paths else "its layers need a cache of their own"
        fast = [way for way in _FAST_WAYS if job.settings.fast_paths and (self._has_slots or not way.has_slots)]
        for way in (*fast, *_PLAIN_WAYS):
            if not (found := objection(way)):
                return way, "" if way.has_slots else reason
            reason = found if way.has_slots else reason
        return _LAST_RESORT, reason

    @cached_property
    def _mixers(self) -> list[torch.nn.Module]:
        return token_mixers(self._model)

    @cached_property
    def _has_slots(self) -> bool:
        ours = self._root.mixers
        return not self._mixers or (ours.can_share_prefixes and bool(ours.forwards()))

    def _complete(self, answers: Sequence[Answer], advance: Advancing, way: _Way, most: int) -> None:
        # Gaudi's default autocast would round the probabilities that tokens are drawn from.
        advance = torch.autocast(self._hardware.device.type, enabled=False)(advance)
        with self._configured(way) as head:
            if not way.has_slots:
                self._in_batches(answers, advance, way, min(most, _PLAIN_BATCH))
                return
            model = SlotModel(
                forward=partial(self._forward, head=head),
                device=self._hardware.device,
                attention_layers=set(replaceable_attention(self._model)),
                is_recurrent=bool(self._mixers),
                has_static_shapes=self._job.has_static_shapes,
                prefill_tokens=self._job.settings.max_tokens or self._job.device.type.enough_tokens,
                free_bytes=self._free_bytes,
            )
            complete(answers, partial(TorchSlots, model), most, advance, self._to_array, model.shortest_prefix)
            while self._in_lockstep(has_work=False):
                idle = self._job.sample_tokens[:1]
                self._logits(idle, PackedLayout([1], [[0]], model.device, []), np.array([0]), head)

    def _in_batches(self, answers: Sequence[Answer], advance: Advancing, way: _Way, most: int) -> None:
        job, batch = self._job, next_batch(answers, most, may_pad=way.may_pad)
        # Ranks that share weights must stop together.
        options = {"synced_gpus": job.engine.shards_weights, "use_cache": way.uses_cache}

        def run(batch: Sequence[Answer], advance: Advancing) -> Tensor:
            images = self._root.images.alone(batch[0].prompt) if batch[0].prompt.spans else {}
            run_batch(self._model, batch, advance, job.stop_token_ids[0], self._hardware.device, **options, **images)
            return torch.zeros(())

        while self._in_lockstep(has_work=bool(batch)):
            idle = [Answer(Prompt.of(job.sample_tokens[:2]), 0, 1)], lambda *_: None
            self._engine.with_weights(partial(run, *((batch, advance) if batch else idle)))
            batch = next_batch(answers, most, may_pad=way.may_pad)

    def _in_lockstep(self, *, has_work: bool) -> bool:
        """Say whether to run the model. Where ranks share its weights, all must for as long as any has work."""
        if self._ranks and self._job.engine.shards_weights:
            return any(self._ranks.all_gather(has_work))
        return has_work

    def _forward(self, tokens: Ids, layout: PackedLayout, places: Ids, *, head: Product | None) -> Tensor:
        self._in_lockstep(has_work=True)
        return self._logits(tokens, layout, places, head)

    def _logits(self, tokens: Ids, layout: PackedLayout, places: Ids, head: Product | None) -> Tensor:
        return self._engine.with_weights(partial(self._root.packed_logits, tokens, layout, places, head))

    def _plain_logits(self, prompt: Prompt, positions: Sequence[int]) -> Floats:
        with self._configured(_LAST_RESORT):
            logits = self._engine.with_weights(
                lambda: self._model(**self._root.images.alone(prompt), use_cache=False).logits
            )
        return logits[0, list(positions)].float().cpu().numpy()

    @contextmanager
    def _configured(self, way: _Way) -> Iterator[Product | None]:
        """Set the model up, and yield any product that takes the place of its output layer."""
        root, paths = self._root, (PACKING,) * way.has_slots + (FUSED_LAYERS,) * way.has_lean_layers
        root.configure(replace(root.execution, fast_paths=paths), training=False)
        with torch.no_grad():
            # Sharded weights are sure to be whole only while their block runs.
            if not way.has_lean_layers or self._job.engine.shards_weights:
                with root.autocast():
                    yield None
                return
            if root.dtype not in self._lean:
                self._lean.clear()
                parts = root.fused_modules, root.dtype, self._hardware, self._free_bytes()
                self._lean[root.dtype] = LeanLayers(self._model, *parts)
            with root.autocast(), self._lean[root.dtype].in_place():
                yield self._lean[root.dtype].head

    def _free_bytes(self) -> int:
        is_shared = self._ranks and self._job.device.uses_main_memory
        return self._hardware.free_bytes() // (self._ranks.local_size if self._ranks and is_shared else 1)


class _Forcing:
    """Hands the logits to our picker, and leaves `generate` the picked token as its only choice."""

    def __init__(self, answers: Sequence[Answer], advance: Advancing, stop: int) -> None:
        self._answers, self._advance, self._stop = answers, advance, stop
        self._running, self._is_first = list(range(len(answers))), True

    def __call__(self, _: Tensor, logits: Tensor) -> Tensor:
        # An answer that starts again has its first token already.
        rows = [row for row in self._running if not self._answers[row].restarts]
        for answer in self._answers if self._is_first else ():
            answer.restarts = False
        if rows:
            self._advance(logits[rows].float(), [self._answers[row] for row in rows])
        self._running = [
            row for row in self._running if not (self._answers[row].is_done or self._answers[row].restarts)
        ]
        self._is_first, tokens = False, [self._stop] * len(logits)
        for row in self._running:
            tokens[row] = self._answers[row].token
        picked = torch.tensor(tokens, device=logits.device)[:, None]
        return torch.full_like(logits, -torch.inf).scatter_(1, picked, 0.0)


def next_batch(answers: Sequence[Answer], most: int, *, may_pad: bool) -> list[Answer]:
    """Return unfinished answers with long prompts. Their limits are equal, so that none outgrows the context."""
    waiting = sorted((each for each in answers if not each.is_done), key=lambda each: -len(each.prompt))
    if pictured := [each for each in waiting if each.prompt.spans]:
        # Each family has its own way of batching pixels.
        return pictured[:1]
    alike = (a for a in waiting if a.limit == waiting[0].limit and (may_pad or len(a.prompt) == len(waiting[0].prompt)))
    return list(alike)[:most]


def run_batch(
    model: Any, answers: Sequence[Answer], advance: Advancing, stop: int, device: Any, **options: Any
) -> None:
    """Advance the answers until each is done or must start again."""
    width = max(len(each.prompt) for each in answers)
    ids = [[stop] * (width - len(each.prompt)) + list(each.prompt.ids) for each in answers]
    mask = [[0] * (width - len(each.prompt)) + [1] * len(each.prompt) for each in answers]
    # Whatever the model's own settings say.
    model.generation_config = GenerationConfig(eos_token_id=stop, pad_token_id=stop)
    # A prompt with images comes with its own.
    if "input_ids" not in options:
        options["input_ids"] = torch.tensor(ids, device=device)
    model.generate(
        attention_mask=torch.tensor(mask, device=device),
        max_new_tokens=answers[0].limit,
        logits_processor=LogitsProcessorList([_Forcing(answers, advance, stop)]),
        **options,
    )


_NEW_TOKENS = 3


class Probe:
    """Prompts of two lengths that share a prefix, which reaches past the attention window if there is one."""

    def __init__(self, tokens: Ids, window: int, stops: Collection[int], images: Sequence[TokenSequence] = ()) -> None:
        shared = window + window // 8 + MIN_SHARED_TOKENS
        pool = np.resize([each for each in tokens.tolist() if each not in stops] or [0], shared + 16).tolist()
        self._rows = [Prompt.of(pool[: shared + 9]), Prompt.of(pool[:shared] + pool[-1:-6:-1])]
        pictured = (with_image(np.array(pool[:shared]), each, np.array(pool[-9:])) for each in images)
        self._rows += [row.as_prompt() for row in pictured]
        self._seen: dict[Answer, list[Floats]] = {}

    def answers(self) -> list[Answer]:
        answers = [Answer(row[: 1 - _NEW_TOKENS], at, _NEW_TOKENS) for at, row in enumerate(self._rows)]
        self._seen = {answer: [] for answer in answers}
        return answers

    def advance(self, logits: Tensor, answers: Sequence[Answer]) -> None:
        for answer, own in zip(answers, logits.cpu().numpy(), strict=True):
            (seen := self._seen[answer]).append(own)
            answer.is_done = len(seen) == _NEW_TOKENS
            answer.token = self._rows[answer.seed].ids[len(seen) - _NEW_TOKENS]

    def expected(self, logits: Callable[[Prompt, Sequence[int]], Floats]) -> Floats:
        return np.concatenate([logits(row, range(len(row) - _NEW_TOKENS, len(row))) for row in self._rows])

    def error(self, expected: Floats) -> float:
        """Return the largest relative difference of the last answers' logits. Some models rule tokens out."""
        is_possible = expected.min(0) > -1e4
        both = (each[:, is_possible] for each in (np.concatenate(list(self._seen.values())), expected))
        ours, plain = (each - each.mean(1, keepdims=True) for each in both)
        return float((np.linalg.norm(ours - plain, axis=1) / (np.linalg.norm(plain, axis=1) + 1e-12)).max())
