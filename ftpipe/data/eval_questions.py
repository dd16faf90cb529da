"""Turns evaluation rows into prompts to generate from, each with a reference answer for scoring."""

import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

from ftpipe.data.chat.reply_parser import Reply
from ftpipe.data.images import thumbnails
from ftpipe.data.messages import Conversation, MessageDict
from ftpipe.data.prompt_format import PromptFormat
from ftpipe.data.rows.records import Record, parse_record, printable_columns
from ftpipe.data.rows.row_types import PROMPT, Rated
from ftpipe.data.sequences import Prompt, TokenSequence, spans_from_json
from ftpipe.data.sources.data_paths import Feed, RawRow, read_batches
from ftpipe.data.tokens.encoder import Encoder

_ROWS_AT_ONCE = 1024


@dataclass(frozen=True)
class Question:
    prompt: Prompt
    # The prompt as the row has it: a text, or the messages before the answer.
    given: str | list[MessageDict]
    reference: Reply
    # 0 where the row has no answer to compare with.
    reference_tokens: int
    columns: Record

    @property
    def asked(self) -> str:
        return self.given if isinstance(self.given, str) else self.given[-1]["content"]

    @property
    def follows_a_call(self) -> bool:
        return not isinstance(self.given, str) and any("tool_calls" in message for message in self.given)

    def shown(self) -> dict[str, Any]:
        """Return the question's text and image thumbnails, for display in a report."""
        return {"prompt": self.asked, **thumbnails(self.prompt.spans)}

    @classmethod
    def of(cls, sequence: TokenSequence, prompt_format: PromptFormat) -> "Question":
        """Build a `Question` from a tokenized prompt-only row."""
        given, tokens = sequence.details["prompt"], sequence.details["reference"]
        reference = prompt_format.parse(tokens) if tokens else Reply("")
        return cls(sequence.as_prompt(), given, reference, len(tokens), sequence.details["columns"])

    def to_json(self) -> dict[str, Any]:
        prompt = self.prompt.ids, [span.to_json() for span in self.prompt.spans]
        return vars(self) | {"prompt": prompt, "reference": asdict(self.reference)}

    @classmethod
    def from_json(cls, saved: dict[str, Any], span_contents: Path | None) -> "Question":
        ids, spans = saved["prompt"]
        prompt = Prompt(tuple(ids), spans_from_json(spans, span_contents))
        return cls(prompt, saved["given"], Reply(**saved["reference"]), saved["reference_tokens"], saved["columns"])


def rows_of(feed: Feed, most: int | None = None) -> Iterator[RawRow]:
    return chain.from_iterable(read_batches(feed, 0, most or sys.maxsize, _ROWS_AT_ONCE))


@dataclass(frozen=True)
class QuestionReader:
    encoder: Encoder
    format: PromptFormat
    # Ask for a conversation's last tool call, and not for the answer that follows its result.
    prefers_calls: bool = False

    def questions(self, row: RawRow) -> list[Question | None]:
        """Return the prompts and reference answers in a data row, with None in place of any that is too long."""
        if not (encoded := self.encoder.encode(row).rows):
            return []
        if row.shape.kind == PROMPT:
            return [Question.of(encoded[0][0], self.format)]
        record = parse_record(row.payload)
        content = row.shape.read(record)
        if isinstance(content, Rated) and not content.is_good:
            # A bad answer is nothing to compare with.
            question = self._answer_in(content.conversation, row, record)
            return [question and replace(question, reference=Reply(""), reference_tokens=0)]
        conversation = getattr(content, "chosen", None) or getattr(content, "conversation", content)
        if not isinstance(conversation, Conversation):
            return [self._question(*each[0].split_last_answer(), None, record) for each in encoded]
        return [self._answer_in(conversation, row, record)]

    def _answer_in(self, conversation: Conversation, row: RawRow, record: Record) -> Question | None:
        messages = conversation.messages
        wanted = [at for at in reversed(range(len(messages))) if conversation.trained[at]]
        for at in sorted(wanted, key=lambda at: self.prefers_calls and not messages[at].tool_calls):
            if tokens := self.encoder.prompt_and_answer(conversation, at):
                return self._question(*tokens, row.shape.as_given(record, messages[:at]), record)
        return None

    def _question(
        self, prompt: Prompt, answer: list[int], given: str | list[MessageDict] | None, row: Record
    ) -> Question:
        given = self.format.decode(prompt.ids) if given is None else given
        return Question(prompt, given, self.format.parse(answer), len(answer), printable_columns(row))
