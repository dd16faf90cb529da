"""Tokenizing a conversation into one labelled sequence in the ways of other trainers, for `data.labelling`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from ftpipe.data.chat.assistant_turns import ChatFormat
from ftpipe.data.chat.template import ANSWER, ANSWERED, ASKED
from ftpipe.data.images import ImageExpander
from ftpipe.data.messages import Conversation, ImagePart, MessageDict, images_in
from ftpipe.data.rows.records import RowError
from ftpipe.data.sequences import Spans
from ftpipe.data.settings import DataSettings
from ftpipe.data.tokenizer import Vocabulary

# A message's content is found by rendering this in its place. The text decides which tokens merge at its edges.
_OTHER_CONTENT = "[[dummy_message]]"
# How many tokens may stand between a message's content and a token that still counts as its end.
_END_DISTANCE = 3
_LEADING_EMPTY_THOUGHT = re.compile(r"\A(<think>\n\n</think>\n\n)")
_MOVED = (
    "the chat template shows message {} differently once another follows, so data.labelling cannot place its labels; "
    "data.labelling=generation trains each answer as it is generated"
)


class Labelled(NamedTuple):
    text: str
    ids: list[int]
    spans: Spans
    labels: list[slice]


@dataclass(frozen=True)
class Labeller:
    """Labels the messages of a conversation that have the indices `wanted`."""

    chat: ChatFormat
    vocabulary: Vocabulary
    images: ImageExpander
    settings: DataSettings
    conversation: Conversation
    wanted: list[int]

    def labelled(self) -> Labelled:
        ways = {"marked": self._marked, "pieces": self._pieces, "content": self._content, "appended": self._appended}
        return ways.get(self.settings.labelling, self._turns)()

    def _marked(self) -> Labelled:
        """Label what the template's generation tags enclose. A template without any is labelled by `_turns`."""
        if not self.chat.renderer.marks_answers or self.settings.train_on != "answers":
            return self._turns()
        if self._images_before(None):
            raise RowError("data.labelling=marked cannot label a row with images; use data.labelling=turns")
        ids, mask = self.chat.renderer.marked(self._dicts, self.conversation.tools)
        edges = [at for at, (before, own) in enumerate(pairwise([0, *mask, 0])) if before != own]
        return Labelled(self._render(self._dicts), ids, (), list(map(slice, edges[::2], edges[1::2])))

    def _turns(self) -> Labelled:
        """Tokenize the text as a whole. An answer's labels run from the end of its prompt to the next message."""
        if self.settings.train_on == "all":
            text = self._render(self._dicts)
            ids, spans = self._encode(text, self._images_before(None))
            return Labelled(text, ids, spans, [slice(0, len(ids))])
        text, edges = "", []
        for index, (prompt, turn) in zip(self.wanted, self._exchanges(self.wanted), strict=True):
            edges.append([self._encode(text + each, self._images_before(index))[0] for each in (prompt, turn)])
            text += turn
        ids, spans = self._encode(text, self._images_before(self.wanted[-1]))
        return Labelled(text, ids, spans, [slice(_shared(start, ids), _shared(end, ids)) for start, end in edges])

    def _pieces(self) -> Labelled:
        """Label as `_turns` does, but tokenize each prompt and each answer alone."""
        messages = self.conversation.messages
        answers = [at for at in range(1, self.wanted[-1] + 1) if messages[at].role == "assistant"]
        whole = Labelled("", [], (), [])
        for (start, index), (prompt, turn) in zip(pairwise([0, *answers]), self._exchanges(answers), strict=True):
            cut = _shared(prompt, turn)
            asked, spans = self._encode(turn[:cut], images_in(messages[start:index]))
            # LLaMA-Factory tokenizes the empty thought that it adds alone too.
            parts = _LEADING_EMPTY_THOUGHT.split(turn[cut:])
            ids = [*whole.ids, *asked, *(token for part in parts for token in self._encode(part)[0])]
            labels = [slice(len(whole.ids) + len(asked), len(ids))] if index in self.wanted else []
            moved = (span.moved(len(whole.ids)) for span in spans)
            whole = Labelled(whole.text + turn, ids, (*whole.spans, *moved), whole.labels + labels)
        return whole

    def _content(self) -> Labelled:
        """Label the tokens that depend on a message's content, and the end token that follows them."""
        dicts, labels = self._dicts, []
        text = self._render(dicts)
        ids, spans = self._encode(text, self._images_before(None))
        turn_ends = self.vocabulary.added_in("".join(self.settings.turn_end_tokens or []))
        for index in range(len(dicts)) if self.settings.train_on == "all" else self.wanted:
            replaced = {"role": dicts[index]["role"], "content": _OTHER_CONTENT}
            # Axolotl's templates read this variable, to render a message as they do in the whole conversation.
            texts = [
                self._render([*dicts[:index], last], real_last_index=len(dicts) - 1)
                for last in (dicts[index], replaced)
            ]
            own, other = (
                self._encode(texts[0], self._images_before(index + 1))[0],
                self._encode(texts[1], self._images_before(index))[0],
            )
            start, stop = _shared(own, other), len(own) - _shared(own[::-1], other[::-1])
            if own[:stop] != ids[:stop]:
                raise RowError(_MOVED.format(index + 1))
            labels.append(slice(start, stop))
            following = ids[stop : stop + _END_DISTANCE + 1]
            for ends in (turn_ends, [self.vocabulary.eos]):
                labels += [slice(at, at + 1) for at, token in enumerate(following, stop) if token in ends][:1]
        return Labelled(text, ids, spans, labels)

    def _appended(self) -> Labelled:
        """Label the last answer, put straight after the generation prompt and closed with EOS."""
        index, vocabulary = self.wanted[-1], self.vocabulary
        prompt = self._render(self._dicts[:index], prompt=True)
        alone = self._render([*self.chat.dialect.as_dicts([ASKED]), self._dicts[index]])
        answer = self.conversation.messages[index].text
        start = alone.rfind(answer if answer in alone else answer.strip())
        text, images = prompt + alone[max(start, 0) :].rstrip(), self._images_before(index)
        asked, spans = self._encode(prompt, images)
        # The prompt keeps its own tokens, also where the answer would merge with its last one.
        answered = self._encode(text, images)[0][len(asked) :]
        closing = [] if vocabulary.eos is None or vocabulary.eos in answered[-1:] else [vocabulary.eos]
        # Axolotl adds BOS even where the template has written one.
        ids, shift = [*vocabulary.leading, *asked, *answered, *closing], len(vocabulary.leading)
        return Labelled(text, ids, tuple(span.moved(shift) for span in spans), [slice(shift + len(asked), len(ids))])

    def _exchanges(self, answers: list[int]) -> list[tuple[str, str]]:
        """Return the text from each answer to the next: through the generation prompt, and through that answer."""
        found, done = [], ""
        for previous, index in pairwise([0, *answers]):
            text = self._render(self._dicts[: index + 1])
            start = len(done) if text.startswith(done) else self._end_in(text, previous, index)
            found.append((self._render(self._dicts[:index], prompt=True)[start:], text[start:]))
            done = text
        return found

    def _end_in(self, text: str, previous: int, last: int) -> int:
        """Return where an earlier answer ends in `text`, for a template that changes it once others follow."""
        asked, answered = self.chat.dialect.as_dicts([ASKED, ANSWERED])
        closing = self._render([asked, answered]).rpartition(ANSWER)[2]
        marked = self._render([*self._dicts[:previous], answered, *self._dicts[previous + 1 : last + 1]])
        _, found, rest = marked.rpartition(ANSWER + closing)
        if not found or not text.endswith(rest):
            raise RowError(_MOVED.format(previous + 1))
        return len(text) - len(rest)

    @cached_property
    def _dicts(self) -> list[MessageDict]:
        return self.chat.dialect.as_dicts(self.conversation.messages)

    def _render(self, messages: list[MessageDict], *, prompt: bool = False, **variables: int) -> str:
        return self.chat.renderer.render(messages, self.conversation.tools, prompt=prompt, more=variables)

    def _images_before(self, index: int | None) -> tuple[ImagePart, ...]:
        return images_in(self.conversation.messages[:index])

    def _encode(self, text: str, images: tuple[ImagePart, ...] = ()) -> tuple[list[int], Spans]:
        expanded, in_text = self.images.expand(text, images)
        encoded = self.vocabulary.encode(expanded)
        return encoded.ids, self.images.token_spans(in_text, encoded)


def _shared(first: Sequence[object], second: Sequence[object]) -> int:
    """Return the length of the common prefix of two texts, or of two lists of token ids."""
    return next(
        (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), min(len(first), len(second))
    )
