"""Checks a GGUF file in llama-server: its tokenization, and its log-probabilities."""

import secrets
import shutil
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path

import numpy as np

from ftpipe.data.messages import Conversation, Message
from ftpipe.data.prompt_format import PromptFormat
from ftpipe.exporters.checks import NotRun
from ftpipe.exporters.format import ExportInputs
from ftpipe.exporters.gguf.served_prompt import AWKWARD_TEXT, ServedPrompt, conversation, served_prompt_of
from ftpipe.exporters.programs import LOOPBACK, Server, environment_without, free_port, serving, threads
from ftpipe.pipeline.errors import FtpipeError

_CONTEXT_TOKENS = 512
# llama.cpp cuts the number of probabilities asked for to its vocabulary.
_ALL_TOKENS = 1 << 21
# Stands for a probability that fp32 rounds to zero.
_LEAST_LOG_PROBABILITY = -104.0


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
    """Return llama.cpp's log-probabilities at each position that exports are checked on."""
    if not shutil.which("llama-server"):
        raise NotRun("llama.cpp's llama-server is not on PATH")
    served = served_prompt_of(trained)
    tokenizer, prompt_format = served.tokenizer, replace(trained.prompt_format, system=None)
    letter = tokenizer.encode("a", add_special_tokens=False)[-1]
    with llama_server(path, max(len(row.ids) for row in prompt_format.probe)) as server:
        for text in [
            AWKWARD_TEXT,
            *(tokenizer.decode(row.ids, skip_special_tokens=True) for row in prompt_format.probe),
        ]:
            _compare_tokens(server, served, prompt_format, unicodedata.normalize("NFC", text).strip() or "a")
        # llama.cpp starts each row at position 0. Rotary positions are relative, so `first_position` changes nothing.
        prompts = [row.ids[: position + 1] for row in prompt_format.probe for position in row.positions]
        return np.stack([_log_probabilities(server, ids, letter) for ids in prompts])


def _compare_tokens(server: Server, served: ServedPrompt, prompt_format: PromptFormat, text: str) -> None:
    """Check that llama.cpp gives a question, under the exported template, the tokens that training would."""
    messages, row = conversation(text), Conversation([Message.of("user", text)], [False])
    request = {"content": served.as_sent(served.text(messages)), "add_special": True, "parse_special": True}
    theirs, ours = server.post("/tokenize", request)["tokens"], list(prompt_format.encode(row).ids)
    if theirs != ours:
        place = next(place for place, (one, other) in enumerate(zip_longest(theirs, ours)) if one != other)
        seen, wanted = (served.tokenizer.convert_ids_to_tokens(ids[place : place + 4]) for ids in (theirs, ours))
        raise FtpipeError(
            f"llama.cpp cuts a prompt into other tokens than training did: {seen} instead of {wanted}, from token "
            f"{place + 1}. Update llama.cpp, or serve export.formats=[merged] with another program."
        )


def _log_probabilities(server: Server, ids: list[int], letter: int) -> np.ndarray:
    # Probabilities come only with a whole character, so one is forced. They are those from before the bias.
    forced = {"n_predict": 1, "temperature": 0, "logit_bias": [[letter, 1000]]}
    answer = server.post("/completion", {"prompt": ids, "n_probs": _ALL_TOKENS, **forced})
    tokens = answer["completion_probabilities"][0]["top_logprobs"]
    # JSON has no NaN, so llama.cpp sends null, which NumPy turns back.
    values = np.array([token["logprob"] for token in sorted(tokens, key=lambda token: token["id"])], np.float32)
    return np.maximum(values, _LEAST_LOG_PROBABILITY)
