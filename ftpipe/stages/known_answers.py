"""Finds how the trained model begins a few held-out answers, so that `ftpipe serve` can check a server by them."""

import math
from collections.abc import Iterator
from itertools import takewhile
from os.path import commonprefix
from typing import Any

import numpy as np

from ftpipe.data.chat.template import QUESTION
from ftpipe.data.prompt_format import PromptFormat
from ftpipe.data.sequences import Prompt, TokenSequence
from ftpipe.exporters.servers.answer_check import CHECKED_TOKENS, prompt_of
from ftpipe.inference.evaluation import Scoring
from ftpipe.inference.loaded_model import LoadedModel
from ftpipe.pipeline.digests import digest_of
from ftpipe.runs.record import KnownAnswer
from ftpipe.stages.tokenize import Tokenized
from ftpipe.training.evaluation import token_predictions
from ftpipe.training.generation_options import Completion

_ROWS = 3
# A token this likely leads the next by 2.2 nats or more, which rounding to 16 or 8 bits does not make up.
_SURE_LOG_PROB = math.log(0.9)


def known_answers(model: LoadedModel, tokenized: Tokenized, scoring: Scoring | None) -> list[KnownAnswer]:
    prompt_format, rows = model.spec.prompt_format, tokenized.evaluation
    if not rows or prompt_format.has_images:
        return []

    def find() -> dict[str, Any]:
        if scoring:
            # These have been generated for the score.
            prompts = [each.prompt for each in scoring.questions[:_ROWS]]
            answered = zip(prompts, model.generate(prompts, scoring.sampling), strict=True)
            return {"answers": [_known_answer(*each, prompt_format) for each in answered]}
        sequences = [rows.row(at)[0] for at in range(min(_ROWS, len(rows)))]
        return {"answers": [_known_answer(*each, prompt_format) for each in _greedy_starts(model, sequences)]}

    task = model.task("known answers", {}, {"rows": tokenized.evaluation_key, "scorer": scoring and scoring.identity})
    return list(model.spec.store.memoize(task.key, find)["answers"])


def _greedy_starts(model: LoadedModel, sequences: list[TokenSequence]) -> Iterator[tuple[Prompt, Completion]]:
    """Yield each first prompt with its greedy answer, up to the token at which that leaves the row's own.

    That takes one forward pass, where generating would have to set up and check the generator.
    """
    starts = [_first_answer(each) for each in sequences if each.loss_mask[1:].any()]
    predictions = token_predictions(model.oom_retry, starts, 1.0, lambda _: None, top_k=1) if starts else []
    for sequence, found in zip(starts, predictions, strict=True):
        prompt, own = sequence.split_last_answer()
        likeliest, log_probs = (each[-len(own) :, 0].tolist() for each in (found.top_ids, found.top_log_probs))
        length = len(commonprefix([likeliest, own])) + 1  # noqa: RUF071
        yield prompt, Completion(likeliest[:length], log_probs[:length])


def _first_answer(sequence: TokenSequence) -> TokenSequence:
    """Cut a sequence shortly after its first answer begins."""
    start = int(np.argmax(sequence.loss_mask))
    end = start + len(list(takewhile(bool, sequence.loss_mask[start : start + CHECKED_TOKENS])))
    return TokenSequence(sequence.ids[:end], sequence.loss_mask[:end])


def _question_of(prompt: Prompt, prompt_format: PromptFormat) -> str:
    """Return the message that gives this prompt, or the last message of a prompt that has several."""
    before, _, after = prompt_format.decode(prompt_of(QUESTION, prompt_format).ids).partition(QUESTION)
    text = prompt_format.decode(prompt.ids)
    question = text.removeprefix(before).removesuffix(after)
    is_one_message = before + question + after == text and not (after.strip() and after.split()[0] in question)
    return question if is_one_message else str(prompt_format.shown(prompt)["prompt"])


def _known_answer(prompt: Prompt, completion: Completion, prompt_format: PromptFormat) -> KnownAnswer:
    sure_tokens = len(list(takewhile(lambda each: each > _SURE_LOG_PROB, completion.log_probs)))
    whole, start = (prompt_format.parse(tokens) for tokens in (completion.tokens, completion.tokens[:sure_tokens]))
    return KnownAnswer(
        question=_question_of(prompt, prompt_format),
        prompt=digest_of(prompt.ids),
        answer=whole.shown,
        sure=commonprefix([prompt_format.markup.letters(each) for each in (whole, start)]),  # noqa: RUF071
    )
