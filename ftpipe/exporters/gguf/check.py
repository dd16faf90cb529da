"""Checks a GGUF file in a private llama-server: its prompts, its answer to a chat request, and its logits."""

import secrets
import shutil
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile, zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from ftpipe.data.prompt_format import PromptFormat
from ftpipe.exporters.format import ExportInputs
from ftpipe.exporters.gguf.tokenization import AWKWARD_TEXT, conversation
from ftpipe.exporters.logit_check import NotRun
from ftpipe.exporters.servers.answer_check import CHECKED_TOKENS, ask, gives, mismatch, prompt_of
from ftpipe.exporters.subprocesses import LOOPBACK, Server, environment_without, free_port, serving, threads
from ftpipe.pipeline.errors import FtpipeError

_CONTEXT_TOKENS = 512
# llama.cpp cuts the number of probabilities asked for to its vocabulary.
_ALL_TOKENS = 1 << 21
# Stands for a probability that fp32 rounds to zero.
_LEAST_LOG_PROBABILITY = -104.0
# A cached prompt is computed in other batches, whose rounding could change a token.
_AFRESH = {"cache_prompt": False}
_ADVICE = "Update llama.cpp, or serve export.formats=[merged] with another program."


@contextmanager
def llama_server(path: Path, longest_prompt: int = 0) -> Iterator[Server]:
    """Serve a GGUF file on the CPU, since training may still hold the GPU."""
    server = Server("llama-server", free_port(), secrets.token_hex(16))
    context = longest_prompt + _CONTEXT_TOKENS
    options = f"--host {LOOPBACK} --port {server.port} --ctx-size {context} --threads {threads()}"
    fixed = "--parallel 1 --device none --no-warmup --no-webui --offline"
    environment = environment_without("LLAMA_") | {"LLAMA_API_KEY": server.key}
    with serving(server, ["llama-server", "--model", path, *options.split(), *fixed.split()], environment, "/health"):
        yield server


def probe_logits(trained: ExportInputs, path: Path) -> np.ndarray:
    """Return llama.cpp's log-probabilities on a few sample rows, for comparison with the trained model."""
    if not shutil.which("llama-server"):
        raise NotRun("llama.cpp's llama-server is not on PATH")
    prompt_format, tokenizer = trained.prompt_format, trained.prompt_format.tokenizer
    letter = tokenizer.encode("a", add_special_tokens=False)[-1]
    texts = [tokenizer.decode(row.ids, skip_special_tokens=True) for row in prompt_format.probe]
    lengths = [len(prompt_of(trained.question, prompt_format)), *(len(row.ids) for row in prompt_format.probe)]
    with llama_server(path, max(lengths)) as server:
        for text in [AWKWARD_TEXT, *texts]:
            _compare_tokens(server, prompt_format, unicodedata.normalize("NFC", text).strip() or "a")
        _compare_answer(server, trained, letter)
        # llama.cpp starts each row at position 0. Rotary positions are relative, so `first_position` changes nothing.
        prompts = [row.ids[: position + 1] for row in prompt_format.probe for position in row.positions]
        return np.stack([_log_probabilities(server, ids, letter) for ids in prompts])


def _served_ids(server: Server, text: str, *, is_chat: bool) -> list[int]:
    """Return the tokens that the server makes of a user's message, with the file's template and its own variables."""
    prompt = server.post("/apply-template", {"messages": conversation(text)})["prompt"] if is_chat else text
    return list(server.post("/tokenize", {"content": prompt, "add_special": True, "parse_special": True})["tokens"])


def _compare_tokens(server: Server, prompt_format: PromptFormat, text: str) -> None:
    """Check that llama.cpp makes the prompt of a user's message that training would."""
    theirs, ours = _served_ids(server, text, is_chat=prompt_format.is_chat), list(prompt_of(text, prompt_format).ids)
    if theirs != ours:
        place = next(place for place, (one, other) in enumerate(zip_longest(theirs, ours)) if one != other)
        seen, wanted = (prompt_format.token_names(ids[place : place + 4]) for ids in (theirs, ours))
        raise FtpipeError(
            f"llama.cpp cuts a prompt into other tokens than training did: {seen} instead of {wanted}, from token "
            f"{place + 1}. {_ADVICE}"
        )


def _compare_answer(server: Server, trained: ExportInputs, letter: int) -> None:
    """Check that a client gets the file's likeliest tokens, as `predict` would read them.

    The logits show how near those are to the trained model's, whose text is no measure: rounding can change a word.
    """
    prompt_format, question = trained.prompt_format, trained.question
    prompt = _served_ids(server, question, is_chat=prompt_format.is_chat)
    if not (tokens := _sendable(_greedy_tokens(server, prompt, letter, trained.stop_ids), trained)):
        return
    expected = prompt_format.parse(tokens)
    served = ask(server, "checked", question, is_chat=prompt_format.is_chat, max_tokens=len(tokens), **_AFRESH).reply
    if not gives(prompt_format, served, expected):
        raise FtpipeError(f"{mismatch(server, question, served, expected)}. {_ADVICE}")


def _greedy_tokens(server: Server, prompt: list[int], letter: int, stops: list[int]) -> list[int]:
    # They are asked for one by one, since llama.cpp fails a request whose text has a broken character.
    tokens: list[int] = []
    while len(tokens) < CHECKED_TOKENS and not set(stops).intersection(tokens):
        likeliest = _next_tokens(server, prompt + tokens, letter, n_probs=1, cache_prompt=bool(tokens))
        tokens.append(likeliest[0]["id"])
    return tokens


def _sendable(tokens: list[int], trained: ExportInputs) -> list[int]:
    """Return the start of an answer, up to a broken character or a special token that training did not teach."""
    own = trained.prompt_format
    stray = own.special_token_ids.difference(own.stop_token_ids, trained.answers.ordinary_tokens)
    tokens = list(takewhile(lambda token: token < own.vocabulary_size and token not in stray, tokens))
    while "\ufffd" in own.decode(tokens):
        tokens.pop()
    return tokens


def _next_tokens(server: Server, ids: list[int], letter: int, **options: Any) -> list[dict[str, Any]]:
    """Return the likeliest next tokens, each with its `id` and `logprob`."""
    # Probabilities come only with a whole character, so a letter is forced. The bias does not affect them.
    forced = {"n_predict": 1, "temperature": 0, "logit_bias": [[letter, 1000]]}
    answer = server.post("/completion", {"prompt": ids, **forced, **options})
    return list(answer["completion_probabilities"][0]["top_logprobs"])


def _log_probabilities(server: Server, ids: list[int], letter: int) -> np.ndarray:
    tokens = _next_tokens(server, ids, letter, n_probs=_ALL_TOKENS)
    # JSON has no NaN, so llama.cpp sends null, which NumPy turns back.
    values = np.array([token["logprob"] for token in sorted(tokens, key=lambda token: token["id"])], np.float32)
    return np.maximum(values, _LEAST_LOG_PROBABILITY)
