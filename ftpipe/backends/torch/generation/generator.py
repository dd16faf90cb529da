"""Generates text on one rank, with continuous batching where that matches the plain model, else in batches."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList

from ftpipe.backends.decoding import Advancing, AnswerState, answers_for, complete, decoding_step
from ftpipe.backends.self_check import window_to_cover
from ftpipe.backends.torch.devices.base import Product, is_out_of_memory
from ftpipe.backends.torch.engines.base import Engine
from ftpipe.backends.torch.forward_overrides import replaced_forwards
from ftpipe.backends.torch.generation.inference_layers import InferenceLayers
from ftpipe.backends.torch.generation.kv_cache import TorchSlots
from ftpipe.backends.torch.mixers.packing import token_mixers
from ftpipe.backends.torch.packed_layout import PackedLayout
from ftpipe.backends.torch.self_check import obstacle_to_packing
from ftpipe.backends.torch.tensor_ops import to_device
from ftpipe.data.sequences import Prompt, TokenSequence
from ftpipe.pipeline.errors import FtpipeError, first_line
from ftpipe.training.backend import Floats
from ftpipe.training.generation_options import Completion, OnAdvance, Prompts, Sampling
from ftpipe.training.prefix_tree import MIN_SHARED_TOKENS, Ids
from ftpipe.training.step_plan import FUSED_LAYERS, PACKING

# Relative differences of logits. A wrong mask or position is off by 5% and more. So can 16-bit rounding be, and then
# both sides are computed again in fp32.
_IN_FP32, _WITH_ROUNDING = 1e-3, 0.01
# A batch that does not refill waits for its longest answer.
_PLAIN_BATCH = 16
_NEW_TOKENS = 3
# With packed prefill, a shorter common prefix is quicker copied into each slot than cached apart.
_PREFIX_WORTH_HOLDING_APART = 64


@dataclass(frozen=True)
class _Strategy:
    # Continuous batching with our KV cache. Without it, transformers' `generate` runs.
    has_slots: bool
    has_inference_layers: bool
    # These concern transformers' `generate`. Some families' caches fail, and some take padding for tokens.
    may_pad: bool = True
    uses_cache: bool = True


_FAST_STRATEGIES = [_Strategy(True, True), _Strategy(True, False), _Strategy(False, True)]
_PLAIN_STRATEGIES = [_Strategy(False, False), _Strategy(False, False, may_pad=False)]
_LAST_RESORT = _Strategy(False, False, may_pad=False, uses_cache=False)


class Generator:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._root, self._job, self._model = engine, engine.root, engine.job, engine.root.model
        self._device = engine.hardware.device
        self._to_array = partial(to_device, device=self._device)
        self._verdicts: dict[tuple[int, bool], tuple[_Strategy, str]] = {}
        self._layers: dict[torch.dtype, InferenceLayers] = {}

    def forget_weights(self) -> None:
        """Drop the weight copies made for fast inference. Call this before the weights change, or to free memory."""
        self._layers.clear()

    def generate(
        self, prompts: Prompts, sampling: Sampling, seeds: Sequence[int], on_advance: OnAdvance, strategy: _Strategy
    ) -> list[Completion]:
        context = getattr(self._model.config.get_text_config(), "max_position_embeddings", None)
        answers = answers_for(prompts, sampling, seeds, context)
        advance = decoding_step(sampling, torch, self._to_array, self._job.stop_token_ids, on_advance)
        is_alone = obstacle_to_packing(self._model, max((len(each.prompt) + each.limit for each in answers), default=0))
        with self._engine.keeping_weights_gathered():
            self._complete(answers, advance, strategy, 1 if is_alone else sampling.at_once)
        return [each.completion for each in answers]

    def strategy_for(self, longest: int, has_spans: bool = False) -> tuple[_Strategy, str]:
        """Return the fastest correct way to generate, and the reason if continuous batching was ruled out."""
        if (case := (window_to_cover(self._model.config, longest), has_spans)) not in self._verdicts:
            self._verdicts[case] = self._first_that_agrees(*case)
        strategy, reason = self._verdicts[case]
        obstacle = obstacle_to_packing(self._model, longest)
        return (replace(strategy, has_slots=False), obstacle) if obstacle else (strategy, reason)

    def _first_that_agrees(self, window: int, has_spans: bool) -> tuple[_Strategy, str]:
        job, span_rows = self._job, self._root.images.pixels.probes if has_spans else ()
        probe = _Probe(job.sample_tokens, window, job.stop_token_ids, span_rows)
        limit = _IN_FP32 if job.device.precision == "fp32" and not job.settings.tf32 else _WITH_ROUNDING
        expected: dict[bool, Floats] = {}

        def error(strategy: _Strategy, in_fp32: bool) -> float:
            with self._root.in_float32(has_backward=False) if in_fp32 else nullcontext():
                if in_fp32 not in expected:
                    expected[in_fp32] = probe.expected(self._plain_logits)
                self._complete(probe.answers(), probe.advance, strategy, _PLAIN_BATCH)
            return float(np.max(self._engine.ranks.all_gather(probe.error(expected[in_fp32]))))

        def objection(strategy: _Strategy) -> str:
            try:
                found = error(strategy, False)
                if not found <= limit and job.device.precision != "fp32":
                    found = error(strategy, True)
            except Exception as failure:
                if is_out_of_memory(failure) or isinstance(failure, FtpipeError | OSError):
                    raise
                return f"it failed on a probe: {first_line(failure)}"
            return "" if found <= limit else f"its logits on a probe differ from the plain model's by {found:.1%}"

        fast, reason = _FAST_STRATEGIES if job.settings.fast_paths else [], ""
        mixers = self._root.mixers
        if fast and self._is_recurrent and not (mixers.can_share_prefixes and mixers.forwards):
            fast, reason = [each for each in fast if not each.has_slots], "its layers need a cache of their own"
        for strategy in (*fast, *_PLAIN_STRATEGIES):
            if not (found := objection(strategy)):
                return strategy, "" if strategy.has_slots else reason
            reason = found if strategy.has_slots else reason
        return _LAST_RESORT, reason

    @cached_property
    def _is_recurrent(self) -> bool:
        return bool(token_mixers(self._model))

    def _complete(self, answers: Sequence[AnswerState], advance: Advancing, strategy: _Strategy, most: int) -> None:
        # Gaudi's default autocast would round the probabilities that tokens are drawn from.
        advance = torch.autocast(self._device.type, enabled=False)(advance)
        with self._configured(strategy) as head:
            if strategy.has_slots:
                self._in_slots(answers, advance, head, most)
            else:
                self._in_batches(answers, advance, strategy, min(most, _PLAIN_BATCH))

    def _in_slots(self, answers: Sequence[AnswerState], advance: Advancing, head: Product | None, most: int) -> None:
        def logits(tokens: Ids, layout: PackedLayout, places: Ids) -> Tensor:
            return self._engine.with_weights(partial(self._root.packed_logits, tokens, layout, places, head))

        def forward(tokens: Ids, layout: PackedLayout, places: Ids) -> Tensor:
            self._in_lockstep(has_work=True)
            return logits(tokens, layout, places)

        # Recurrent layers and static shapes need each prompt to be prefilled alone.
        reads_one_by_one = self._is_recurrent or self._job.has_static_shapes
        shortest_prefix = MIN_SHARED_TOKENS if reads_one_by_one else _PREFIX_WORTH_HOLDING_APART
        open_slots = partial(TorchSlots, self._engine, forward, reads_one_by_one)
        complete(answers, open_slots, most, advance, self._to_array, shortest_prefix)
        while self._in_lockstep(has_work=False):
            logits(self._job.sample_tokens[:1], PackedLayout([1], [[0]], self._device, []), np.array([0]))

    def _in_batches(self, answers: Sequence[AnswerState], advance: Advancing, strategy: _Strategy, most: int) -> None:
        batch = _next_batch(answers, most, may_pad=strategy.may_pad)
        while self._in_lockstep(has_work=bool(batch)):
            if batch:
                self._engine.with_weights(partial(self._run_batch, batch, advance, strategy))
            else:
                idle = AnswerState(Prompt.of(self._job.sample_tokens[:2]), 0, 1)
                self._engine.with_weights(partial(self._run_batch, [idle], lambda *_: None, strategy))
            batch = _next_batch(answers, most, may_pad=strategy.may_pad)

    def _run_batch(self, answers: Sequence[AnswerState], advance: Advancing, strategy: _Strategy) -> Tensor:
        """Decode one batch of prompts with transformers' `generate`."""
        stop, width = self._job.stop_token_ids[0], max(len(each.prompt) for each in answers)
        ids = np.array([[stop] * (width - len(each.prompt)) + list(each.prompt.ids) for each in answers])
        mask = [[0] * (width - len(each.prompt)) + [1] * len(each.prompt) for each in answers]
        # A prompt with images is alone in its batch, so no padding shifts its spans.
        inputs = self._root.images.padded([each.prompt for each in answers], ids)
        inputs["input_ids"] = torch.tensor(ids, device=self._device)
        # Replaces the model's own sampling settings, which would change the logits.
        self._model.generation_config = GenerationConfig(eos_token_id=stop, pad_token_id=stop)
        # Runs until each answer is done or, in constrained decoding, backtracks.
        self._model.generate(
            **inputs,
            attention_mask=torch.tensor(mask, device=self._device),
            max_new_tokens=answers[0].limit,
            logits_processor=LogitsProcessorList([_Forcing(answers, advance, stop)]),
            use_cache=strategy.uses_cache,
            # Ranks that share weights must stop together.
            synced_gpus=self._job.engine.shards_weights,
        )
        return torch.zeros(())

    def _in_lockstep(self, *, has_work: bool) -> bool:
        """Return whether this rank must run the model. With sharded weights, all ranks run while any has work left."""
        return any(self._engine.ranks.all_gather(has_work)) if self._job.engine.shards_weights else has_work

    def _plain_logits(self, prompt: Prompt, positions: Sequence[int]) -> Floats:
        with self._configured(_LAST_RESORT):
            logits = self._engine.with_weights(
                lambda: self._model(**self._root.images.alone(prompt), use_cache=False).logits
            )
        return logits[0, list(positions)].float().cpu().numpy()

    @contextmanager
    def _configured(self, strategy: _Strategy) -> Iterator[Product | None]:
        """Set up the model for generation inside the context, and yield a faster LM head function or None."""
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
                self._layers[root.dtype] = InferenceLayers(root, self._engine.hardware, self._engine.free_bytes())
            with root.autocast(), replaced_forwards(self._layers[root.dtype].forwards):
                yield self._layers[root.dtype].head


class _Forcing:
    """A logits processor that forces transformers' `generate` to emit the tokens that ftpipe's own decoding picks."""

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
    """Pick up to `most` unfinished prompts that transformers' `generate` can run together, longest first."""
    waiting = sorted((each for each in answers if not each.is_done), key=lambda each: -len(each.prompt))
    if pictured := [each for each in waiting if each.prompt.spans]:
        # Each family has its own way of batching pixels.
        return pictured[:1]
    alike = (a for a in waiting if a.limit == waiting[0].limit and (may_pad or len(a.prompt) == len(waiting[0].prompt)))
    return list(alike)[:most]


class _Probe:
    """Fixed prompts and continuations for checking that optimized generation gives the right logits."""

    def __init__(self, tokens: Ids, window: int, stops: Collection[int], span_rows: Sequence[TokenSequence]) -> None:
        # The shared prefix is longer than any sliding window.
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
        """Return the largest relative error of the recorded logits, ignoring tokens that the model masks out."""
        is_possible = expected.min(0) > -1e4
        ours, plain = np.concatenate(list(self._seen.values()))[:, is_possible], expected[:, is_possible]
        ours, plain = ours - ours.mean(1, keepdims=True), plain - plain.mean(1, keepdims=True)
        return float((np.linalg.norm(ours - plain, axis=1) / (np.linalg.norm(plain, axis=1) + 1e-12)).max())
