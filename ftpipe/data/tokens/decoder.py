"""Tokens back to text, for showing prompts and answers. Needs no heavy import."""

import re
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

from ftpipe.data.chat.replies import Reply, ReplyFormat
from ftpipe.data.images.media import split_prompt

_NO_THOUGHT = re.compile(r"^\s*<think>\s*(</think>)?\s*$")
_ROLE_LINE = re.compile(r"^\s*((user|assistant|model)(\n|$)|(User|Assistant):)")


class Decoder:
    def __init__(self, tokenizer_folder: Path, stop_token_ids: Sequence[int], chat_token_ids: Sequence[int]) -> None:
        from tokenizers import Tokenizer

        self._tokenizer = Tokenizer.from_file(str(tokenizer_folder / "tokenizer.json"))
        special = [number for number, token in self._tokenizer.get_added_tokens_decoder().items() if token.special]
        self._stops, self._markers = set(stop_token_ids), {*chat_token_ids, *special}

    @property
    def size(self) -> int:
        return int(self._tokenizer.get_vocab_size())

    def text(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(tokens), skip_special_tokens=False))

    def names(self, tokens: Sequence[int]) -> list[str]:
        return [self._tokenizer.id_to_token(token) or "" for token in tokens]

    def answer(self, tokens: Sequence[int]) -> str:
        """Decode an answer without its stop token, or with an ellipsis if it never reached one."""
        return self.text(tokens[:-1]) if tokens and tokens[-1] in self._stops else self.text(tokens) + "…"

    def reply(self, tokens: Sequence[int], markup: ReplyFormat) -> Reply:
        has_ended = bool(tokens) and tokens[-1] in self._stops
        return markup.read(self.text(tokens[:-1] if has_ended else tokens), is_cut_off=not has_ended)

    def question_in(self, prompt: Sequence[int]) -> str:
        """Return the prompt's last message: the text between the template's last markers."""
        prompt = split_prompt(prompt)[0]
        runs = [list(run) for is_marker, run in groupby(prompt, self._markers.__contains__) if not is_marker]
        texts = [_NO_THOUGHT.sub("", _ROLE_LINE.sub("", self.text(run))).strip() for run in runs]
        return next((text for text in reversed(texts) if text), "")
