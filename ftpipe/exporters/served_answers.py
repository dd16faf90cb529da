"""What a server must be told in order to answer as `ftpipe predict` does, in each server's own terms."""

import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from ftpipe.data.chat.reply_parser import THINK
from ftpipe.data.chat.template import ASKED
from ftpipe.data.messages import Conversation
from ftpipe.data.prompt_format import PromptFormat
from ftpipe.models.files import tokenizer_fingerprint
from ftpipe.pipeline.cache_store import Store

_VERSION = 2
HERMES, QWEN_XML = '<tool_call>{"name":"', "<tool_call><function="
# How a `response_template` describes those two forms of a tool call.
_CALL_FIELDS: dict[str, dict[str, Any]] = {
    HERMES: {
        "open_pattern": r"\s*<tool_call>",
        "close": "</tool_call>",
        "content": "json",
        "transform": {"type": "function", "function": "{content}"},
    },
    QWEN_XML: {
        "open_pattern": r"\s*<tool_call>\s*<function=(?P<name>[^<>]+)>",
        "close": "</tool_call>",
        "content": "xml-inline",
        "content_args": {"tag_pattern": r"<parameter=(?P<key>[^<>]+)>\n?(?P<value>.*?)\n?</parameter>"},
        "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
    },
}
# Above any difference between two logits, and small enough that fp32 keeps their order.
_LABEL_BIAS = 1000.0
# transformers' server ignores a request's temperature unless sampling is on, and vLLM ignores `do_sample`. transformers
# refuses to save a temperature of 0.
GREEDY = {"do_sample": True, "temperature": 1e-6, "top_k": 0}


@dataclass(frozen=True)
class ServedAnswers:
    # The special tokens that an answer may hold. A server drops those, so exports mark them as ordinary.
    ordinary_tokens: list[int] = field(default_factory=list)
    # Whether each answer begins with a thought between <think> tags, if only an empty one.
    thinks: bool = False
    # Whether special tokens set reasoning apart, so that decoding without them would run it into the answer.
    has_special_markup: bool = False
    # The text that stands before an answer in a prompt, and how a tool call begins, without white space.
    header: str = ""
    call_opener: str = ""
    stops: list[str] = field(default_factory=list)
    # Of a classifier: the tokens that end every prompt, and each label's answer, as text and as tokens with its stop.
    prompt_end: list[int] = field(default_factory=list)
    label_texts: list[str] = field(default_factory=list)
    label_tokens: list[list[int]] = field(default_factory=list)

    @classmethod
    def of(cls, own: PromptFormat, labels: Sequence[str], store: Store) -> "ServedAnswers":
        """Find these out once, so that a cached run loads no tokenizer."""
        tokens = tokenizer_fingerprint(own.tokenizer_folder, store), own.stop_token_ids, own.chat_token_ids
        settings = own.is_chat, own.template_args, own.control_tokens, own.labelling
        question = ["served answers", _VERSION, tokens, settings, list(labels)]
        return cls(**store.memoize(question, lambda: asdict(cls._found(own, labels))))

    @classmethod
    def _found(cls, own: PromptFormat, labels: Sequence[str]) -> "ServedAnswers":
        if not own.is_chat:
            return cls(_special_in_answers(own))
        chat, markup = own.chat, own.markup
        ordinary = _special_in_answers(own)
        closer = own.tokenizer.encode(markup.thought_closer, add_special_tokens=False)
        return cls(
            ordinary_tokens=ordinary,
            has_special_markup=bool(own.special_token_ids.intersection(closer).difference(ordinary)),
            thinks=THINK[1] in markup.lead or markup.opens_thought,
            header=chat.answer_header.partition(THINK[0])[0],
            call_opener="".join(markup.call_opener.split()),
            stops=own.token_names(own.stop_token_ids),
            **(_held_to(labels, own) if labels else {}),
        )

    @property
    def grammar(self) -> str:
        """Return the grammar that holds llama.cpp to the labels, or "" if there are none."""
        choices = " | ".join(map(_in_grammar, self.label_texts))
        return choices and f"root ::= {choices}"

    def sequence_bias(self) -> list[Any]:
        """Return the `sequence_bias` that holds transformers to the labels: it favours each label's next token."""
        starts = {tuple(tokens[:length]) for tokens in self.label_tokens for length in range(1, len(tokens) + 1)}
        return [[[*self.prompt_end, *start], _LABEL_BIAS] for start in sorted(starts) if self.prompt_end]

    def response_template(self) -> dict[str, Any] | None:
        """Return the template by which transformers' server finds reasoning and tool calls, or None to keep its own."""
        calls = _CALL_FIELDS.get(self.call_opener)
        if not (self.header and (calls or self.thinks)):
            return None
        fields = {
            "reasoning_content": {"open": THINK[0], "close_pattern": rf"{THINK[1]}\s*"},
            **({"tool_calls": calls | {"repeats": True}} if calls else {}),
            "content": {"close": self.stops},
        }
        return {"start_anchor": self.header, "fields": fields}


def _special_in_answers(own: PromptFormat) -> list[int]:
    """Return the special tokens that training may have taught, except those that frame a conversation."""
    tokenizer, special = own.tokenizer, own.special_token_ids
    taught = special if own.control_tokens == "tokens" else special.intersection(own.chat_token_ids)
    with_a_role = [text for text in tokenizer.special_tokens_map.values() if isinstance(text, str)]
    frame = tokenizer.encode(own.chat.plain_sample(), add_special_tokens=False) if own.is_chat else []
    return sorted(taught.difference(frame, own.stop_token_ids, tokenizer.convert_tokens_to_ids(with_a_role)))


def _held_to(labels: Sequence[str], own: PromptFormat) -> dict[str, Any]:
    """Return the labels' answers as they go on from a server's prompt, or nothing if they do not."""
    asked = Conversation([ASKED], [False])
    prompt, before_label = own.encode(asked).ids, own.encode(asked, label=labels[0]).ids
    turns = [(*before_label, *tokens) for tokens in own.label_tokens(labels)]
    if any(turn[: len(prompt)] != prompt for turn in turns):
        return {}
    answers = [list(turn[len(prompt) :]) for turn in turns]
    return {
        "prompt_end": _common_end(own, prompt),
        "label_texts": [own.parse(tokens).written for tokens in answers],
        "label_tokens": answers,
    }


def _common_end(own: PromptFormat, prompt: Sequence[int]) -> list[int]:
    """Return the tokens with which a prompt ends, whatever the last character of its question."""
    others = [own.encode(Conversation([ASKED.with_parts(f"Why{end}")], [False])).ids for end in ("?", "\n", " ", "1")]
    length = 0
    while length < len(prompt) and all(tuple(each[-length - 1 :]) == prompt[-length - 1 :] for each in others):
        length += 1
    return list(prompt[len(prompt) - length :])


def _in_grammar(text: str) -> str:
    return '"' + re.sub(r'["\\\x00-\x1f]', lambda found: f"\\x{ord(found[0]):02X}", text) + '"'
