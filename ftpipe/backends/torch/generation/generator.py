"""Generation on one rank, by the fastest strategy whose logits agree with the plain model's on a probe."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList

from ftpipe.backends.generation.sampler import AnswerState
from ftpipe.backends.generation.scheduler import Advancing, answers_for, complete, decoding_step
from ftpipe.backends.job import Job
from ftpipe.backends.self_check import window_to_cover
from ftpipe.backends.torch.blocks import replaced_forwards
from ftpipe.backends.torch.devices.base import Product, TorchDevice, is_out_of_memory
from ftpipe.backends.torch.engines.base import Engine
from ftpipe.backends.torch.generation.inference_layers import InferenceLayers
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
_NEW_TOKENS = 3


@dataclass(frozen=True)
class _Strategy:
    # Continuous batching with our KV cache. Without it, transformers' `generate` runs.
    has_slots: bool
    has_inference_layers: bool
    # These concern transformers' `generate`. Some families' caches fail, and some take padding for tokens.
    may_pad: bool = True
    uses_cache: bool = True


_FAST_STRATEGIES = _Strategy(True, True), _Strategy(True, False), _Strategy(False, True)
_PLAIN_STRATEGIES = _Strategy(False, False), _Strategy(False, False, may_pad=False)
_LAST_RESORT = _Strategy(False, False, may_pad=False, uses_cache=False)


class Generator:
    def __init__(
        self, root: LossModel, engine: Engine, job: Job, hardware: TorchDevice, ranks: ProcessGroup | None
    ) -> None:
        self._root, self._engine, self._job, self._hardware, self._ranks = root, engine, job, hardware, ranks
        self._model, self._to_array = root.model, partial(to_device, device=hardware.device)
        self._verdicts: dict[tuple[int, bool], tuple[_Strategy, str]] = {}
        self._layers: dict[torch.dtype, InferenceLayers] = {}

    def forget_weights(self) -> None:
        """Drop the inference layers' copies of the weights, before the weights change or the memory is needed."""
        self._layers.clear()

    def generate(
        self, prompts: Prompts, sampling: Sampling, seeds: Sequence[int], on_advance: OnAdvance, strategy: _Strategy
    ) -> list[Completion]:
        context = getattr(self._model.config.get_text_config(), "max_position_embeddings", None)
        answers = answers_for(prompts, sampling, seeds, context)
        advance = decoding_step(sampling, torch, self._to_array, self._job.stop_token_ids, on_advance)
        is_alone = obstacle_to_packing(self._model, max((len(each.prompt) + each.limit for each in answers), default=0))
        with self._engine.keeping_weights_gathered(self._free_bytes):
            self._complete(answers, advance, strategy, 1 if is_alone else sampling.at_once)
        return [each.completion for each in answers]

    def strategy_for(self, longest: int, has_spans: bool = False) -> tuple[_Strategy, str]:
        """Return the strategy for sequences of up to `longest` tokens, and the reason if it is not the fast one."""
        if (case := (window_to_cover(self._model.config, longest), has_spans)) not in self._verdicts:
            self._verdicts[case] = self._first_that_agrees(*case)
        strategy, reason = self._verdicts[case]
        obstacle = obstacle_to_packing(self._model, longest)
        return (replace(strategy, has_slots=False), obstacle) if obstacle else (strategy, reason)

    def _first_that_agrees(self, window: int, has_spans: bool) -> tuple[_Strategy, str]:
        job, span_rows = self._job, self._root.images.pixels.probes if has_spans else ()
        probe = _Probe(job.sample_tokens, window, job.stop_token_ids, span_rows)
        expected: dict[bool, Floats] = {}

        def error(strategy: _Strategy, in_fp32: bool) -> float:
            with self._root.in_float32(has_backward=False) if in_fp32 else nullcontext():
                if in_fp32 not in expected:
                    expected[in_fp32] = probe.expected(self._plain_logits)
                self._complete(probe.answers(), probe.advance, strategy, _PLAIN_BATCH)
            own = probe.error(expected[in_fp32])
            return float(np.max(self._ranks.all_gather(own))) if self._ranks else own

        def objection(strategy: _Strategy) -> str:
            is_exact = job.device.precision == "fp32" and not job.settings.tf32
            try:
                found = error(strategy, False)
                if not found <= (limit := _IN_FP32 if is_exact else _WITH_ROUNDING) and job.device.precision != "fp32":
                    found = error(strategy, True)
            except Exception as failure:
                if is_out_of_memory(failure) or isinstance(failure, FtpipeError | OSError):
                    raise
                return f"it failed on a probe: {first_line(failure)}"
            return "" if found <= limit else f"its logits on a probe differ from the plain model's by {found:.1%}"

        reason = "" if self._has_slots or not job.settings.fast_paths else "its layers need a cache of their own"
        fast = [
            strategy
            for strategy in _FAST_STRATEGIES
            if job.settings.fast_paths and (self._has_slots or not strategy.has_slots)
        ]
        for strategy in (*fast, *_PLAIN_STRATEGIES):
            if not (found := objection(strategy)):
                return strategy, "" if strategy.has_slots else reason
            reason = found if strategy.has_slots else reason
        return _LAST_RESORT, reason

    @cached_property
    def _mixers(self) -> list[torch.nn.Module]:
        return token_mixers(self._model)

    @cached_property
    def _has_slots(self) -> bool:
        ours = self._root.mixers
        return not self._mixers or (ours.can_share_prefixes and bool(ours.forwards()))

    def _complete(self, answers: Sequence[AnswerState], advance: Advancing, strategy: _Strategy, most: int) -> None:
        # Gaudi's default autocast would round the probabilities that tokens are drawn from.
        advance = torch.autocast(self._hardware.device.type, enabled=False)(advance)
        with self._configured(strategy) as head:
            if not strategy.has_slots:
                self._in_batches(answers, advance, strategy, min(most, _PLAIN_BATCH))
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

    def _in_batches(self, answers: Sequence[AnswerState], advance: Advancing, strategy: _Strategy, most: int) -> None:
        job, batch = self._job, _next_batch(answers, most, may_pad=strategy.may_pad)
        # Ranks that share weights must stop together.
        options = {"synced_gpus": job.engine.shards_weights, "use_cache": strategy.uses_cache}

        def run(batch: Sequence[AnswerState], advance: Advancing) -> Tensor:
            images = self._root.images.alone(batch[0].prompt) if batch[0].prompt.spans else {}
            _run_batch(self._model, batch, advance, job.stop_token_ids[0], self._hardware.device, **options, **images)
            return torch.zeros(())

        while self._in_lockstep(has_work=bool(batch)):
            if batch:
                self._engine.with_weights(partial(run, batch, advance))
            else:
                idle = AnswerState(Prompt.of(job.sample_tokens[:2]), 0, 1)
                self._engine.with_weights(partial(run, [idle], lambda *_: None))
            batch = _next_batch(answers, most, may_pad=strategy.may_pad)

    def _in_lockstep(self, *, has_work: bool) -> bool:
        """Return whether this rank must run the model. With sharded weights, every rank must while any has work."""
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
    def _configured(self, strategy: _Strategy) -> Iterator[Product | None]:
        """Configure the model for a strategy. Yield the function that replaces its output layer, or None."""
        root, wanted = self._root, {PACKING: strategy.has_slots, FUSED_LAYERS: strategy.has_inference_layers}
        paths = tuple(path for path in wanted if wanted[path])
        root.configure(replace(root.execution, fast_paths=paths), training=False)
        with torch.no_grad():
            # Sharded weights are sure to be whole only while their block runs.
            if not strategy.has_inference_layers or self._job.engine.shards_weights:
                with root.autocast():
                    yield None
                return
            if root.dtype not in self._layers:
                self._layers.clear()
                free = self._free_bytes()
                self._layers[root.dtype] = InferenceLayers(
                    self._model, root.fused_modules, root.dtype, self._hardware, free
                )
            with root.autocast(), replaced_forwards(self._layers[root.dtype].forwards):
                yield self._layers[root.dtype].head

    def _free_bytes(self) -> int:
        is_shared = self._ranks and self._job.device.uses_main_memory
        return self._hardware.free_bytes() // (self._ranks.local_size if self._ranks and is_shared else 1)


class _Forcing:
    """A logits processor for transformers' `generate` that lets our picker choose, and forces its token."""

    def __init__(self, answers: Sequence[AnswerState], advance: Advancing, stop: int) -> None:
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


def _next_batch(answers: Sequence[AnswerState], most: int, *, may_pad: bool) -> list[AnswerState]:
    """Pick the next batch for transformers' `generate`: unfinished answers with one token limit, longest first."""
    waiting = sorted((each for each in answers if not each.is_done), key=lambda each: -len(each.prompt))
    if pictured := [each for each in waiting if each.prompt.spans]:
        # Each family has its own way of batching pixels.
        return pictured[:1]
    alike = (a for a in waiting if a.limit == waiting[0].limit and (may_pad or len(a.prompt) == len(waiting[0].prompt)))
    return list(alike)[:most]


def _run_batch(
    model: Any, answers: Sequence[AnswerState], advance: Advancing, stop: int, device: Any, **options: Any
) -> None:
    """Run transformers' `generate` on a batch, until each answer is done or must restart from its prompt."""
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


class _Probe:
    """A few fixed answers whose logits test a strategy. Their shared prefix reaches past any sliding window."""

    def __init__(self, tokens: Ids, window: int, stops: Collection[int], span_rows: Sequence[TokenSequence]) -> None:
        shared = window + window // 8 + MIN_SHARED_TOKENS
        pool = np.resize([each for each in tokens.tolist() if each not in stops] or [0], shared + 16).tolist()
        self._rows = [Prompt.of(pool[: shared + 9]), Prompt.of(pool[:shared] + pool[-1:-6:-1])]
        self._rows += [each.between(pool[:shared], pool[-9:]).as_prompt() for each in span_rows]
        self._seen: dict[AnswerState, list[Floats]] = {}

    def answers(self) -> list[AnswerState]:
        answers = [AnswerState(row[: 1 - _NEW_TOKENS], at, _NEW_TOKENS) for at, row in enumerate(self._rows)]
        self._seen = {answer: [] for answer in answers}
        return answers

    def advance(self, logits: Tensor, answers: Sequence[AnswerState]) -> None:
        for answer, own in zip(answers, logits.cpu().numpy(), strict=True):
            (seen := self._seen[answer]).append(own)
            answer.is_done = len(seen) == _NEW_TOKENS
            answer.token = self._rows[answer.seed].ids[len(seen) - _NEW_TOKENS]

    def expected(self, logits: Callable[[Prompt, Sequence[int]], Floats]) -> Floats:
        return np.concatenate([logits(row, range(len(row) - _NEW_TOKENS, len(row))) for row in self._rows])

    def error(self, expected: Floats) -> float:
        """Return the largest relative error of the recorded logits, apart from tokens that the model rules out."""
        is_possible = expected.min(0) > -1e4
        ours, plain = np.concatenate(list(self._seen.values()))[:, is_possible], expected[:, is_possible]
        ours, plain = ours - ours.mean(1, keepdims=True), plain - plain.mean(1, keepdims=True)
        return float((np.linalg.norm(ours - plain, axis=1) / (np.linalg.norm(plain, axis=1) + 1e-12)).max())
