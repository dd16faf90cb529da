"""Tokenizing a data row into a prompt, or into training sequences with a loss mask."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import Any

import numpy as np

from ftpipe.data.chat.assistant_turns import ChatFormat, Turn, check_answer, check_context, with_thought
from ftpipe.data.chat.labelling import Labeller
from ftpipe.data.chat.template import ANSWERED
from ftpipe.data.dropped_rows import EncodedRow, Flag
from ftpipe.data.hold_out import Split, group_of
from ftpipe.data.images import ImageExpander, ImageSetup
from ftpipe.data.messages import Conversation, Message, MessageDict
from ftpipe.data.row_digests import prefix_digests
from ftpipe.data.rows.column_roles import RowContent
from ftpipe.data.rows.records import MAX_ROW_BYTES, Record, RowError, RowFilter, parse_record, printable_columns
from ftpipe.data.rows.row_types import Document, Pair, Pretokenized, PromptOnly, Rated
from ftpipe.data.rows.unused_fields import is_new_leftover
from ftpipe.data.sequences import Prompt, TokenSequence
from ftpipe.data.settings import TEMPLATE_DATE, TEMPLATE_VARIABLES, DataSettings
from ftpipe.data.sources.data_paths import RawRow
from ftpipe.data.tokenizer import TOKEN_BREAK, Vocabulary, add_own_tokens, any_of, load_tokenizer, use_template
from ftpipe.data.tokens.loss_masks import TokenizedTurns, label_prompts, shortened_pair
from ftpipe.data.tokens.turn_tokens import TurnTokenizer
from ftpipe.models.files import ModelFiles
from ftpipe.models.settings import CONVERSATIONS, ModelSettings
from ftpipe.pipeline.errors import InputError
from ftpipe.pipeline.unused_settings import enforce_facts

# The two ends of a token's character offsets.


class Encoder:
    """Tokenizes rows and builds their loss masks with one tokenizer, following the `data` settings."""

    def __init__(
        self,
        tokenizer: Any,
        settings: DataSettings,
        max_length: int,
        own_tokens: Sequence[str] = (),
        images: ImageSetup | None = None,
        chunk_length: int | None = None,
    ) -> None:
        """`own_tokens` are the user's model.special_tokens. `chunk_length` replaces `max_length` for raw text."""
        self.tokenizer, self.max_length, self.chunk_length = tokenizer, max_length, chunk_length or max_length
        self.vocabulary = Vocabulary(tokenizer)
        self._settings, self._filter = settings, RowFilter(settings.filter)
        self.own_tokens, self.images = own_tokens, ImageExpander(images or ImageSetup())
        self._special = any_of({*self.vocabulary.special} - {*own_tokens})
        # A template can lay turns out differently under each set of variables, so each is probed.
        self._chat_under = lru_cache(64)(self._probed_chat)
        self._held_out_groups: set[int] = set()
        self._common: set[int] = set()
        self._drops_test_rows = False

    def for_training(self, split: Split) -> "Encoder":
        """Return the encoder for training rows. It drops the test rows and held-out twins that the split missed."""
        encoder = copy(self)
        encoder._held_out_groups, encoder._common = set(split.open_groups), set(split.common)
        encoder._drops_test_rows = self._settings.test_rows == "hold_out"
        return encoder

    def for_evaluation(self) -> "Encoder":
        """Return the encoder for held-out rows. It puts the loss only on answers, even with data.train_on=all."""
        if self._settings.train_on != "all":
            return self
        settings = replace(self._settings, train_on="answers")
        return Encoder(self.tokenizer, settings, self.max_length, self.own_tokens, self.images.setup, self.chunk_length)

    def prompt(self, history: Conversation, room: int | None = None) -> Prompt:
        """Tokenize a conversation as a prompt, rendered as in training. It may be cut soon after `room` tokens."""
        return self._unlabelled(history, room)[0].as_prompt()

    def text_prompt(self, text: str, room: int | None = None) -> Prompt:
        """Encode raw text as the start of a training document: after any BOS, and without EOS."""
        return Prompt.of(self.vocabulary.leading + self._text_ids(text, room))

    def prompt_and_answer(self, conversation: Conversation, at: int) -> tuple[Prompt, list[int]] | None:
        """Tokenize the assistant message at index `at` and its prompt as in training, or return None if too long."""
        alone = replace(conversation, messages=conversation.messages[: at + 1], trained=[False] * at + [True])
        # A caller that cares about a broken row has encoded all of it before.
        with suppress(RowError):
            if (encoded := self.conversation(alone)).rows and Flag.TRUNCATED not in encoded.flags:
                prompt, answer = encoded.rows[0][-1].split_last_answer()
                if self._settings.labelling == "generation":
                    return prompt, answer
                # data.labelling may go on past the stop token, where generation ends.
                stops = [self.vocabulary.added.get(token) in self.chat.terminators for token in answer]
                return prompt, answer[: max((at for at, stop in enumerate(stops, 1) if stop), default=None)]
        return None

    def special_tokens(
        self, occurring: Callable[[set[int]], set[int]], *, has_conversations: bool, has_text: bool
    ) -> dict[str, Any]:
        """Find the ids of the stop tokens and of the special tokens that the chat template emits.

        `occurring` filters token ids to those in the data, so that unused reasoning and tool tokens are left out.
        """
        vocabulary, spelt = self.vocabulary, None
        stops: list[int | None] = []
        emitted: set[int] = set()
        if has_conversations:
            chat = self.chat
            emitted = set(vocabulary.added_in(chat.plain_sample()))
            emitted |= occurring(set(vocabulary.added_in(chat.rare_sample())) - emitted)
            numbers = {text: number for number, text in vocabulary.added.items()}
            stops = [numbers[text] for text in chat.terminators if numbers.get(text) in emitted]
            spelt = None if chat.terminators[0] in numbers else chat.terminators[0]
        if not stops or has_text:
            stops.append(vocabulary.eos)
        return {
            "stop_token_ids": [number for number in dict.fromkeys(stops) if number is not None],
            "chat_token_ids": sorted(emitted | set(self.tokenizer.convert_tokens_to_ids(list(self.own_tokens)))),
            "spelt_terminator": spelt,
        }

    @cached_property
    def chat(self) -> ChatFormat:
        chat = ChatFormat(self.tokenizer, self.vocabulary, self._settings.template_date, self._settings.template_args)
        if self._settings.system and not chat.dialect.has_system:
            raise InputError(
                "data.system is set, but the chat template has no place for a system prompt. Add data.system=null, "
                "or choose another template with model.chat_template."
            )
        return chat

    def encode(self, row: RawRow) -> EncodedRow:
        """Tokenize a data row of any kind. For an unusable row, return no sequences and flags that say why."""
        self.images.begin_row(row.folder)
        try:
            encoded = self._encoded(row)
        except RowError as error:
            encoded = EncodedRow(flags=Flag.BROKEN, problem=str(error))
        encoded.outside = self.images.outside
        return encoded

    def _encoded(self, row: RawRow) -> EncodedRow:
        if not self._filter.keeps(record := parse_record(row.payload)):
            return EncodedRow(flags=Flag.FILTERED)
        if self._drops_test_rows and row.shape.test_mark(record):
            return EncodedRow(flags=Flag.TEST_ROW)
        content, leftovers = row.shape.read_with_leftovers(record)
        encoded = self._encoded_content(row, record, content, leftovers)
        encoded.digests = prefix_digests(content, row.folder, self.images.outside) if encoded.rows else []
        if encoded.digests and group_of(encoded.digests, self._common) in self._held_out_groups:
            return EncodedRow(flags=Flag.HELD_OUT_TWIN)
        return encoded

    def _encoded_content(
        self, row: RawRow, record: Record, content: RowContent, leftovers: list[tuple[str, str]]
    ) -> EncodedRow:
        if isinstance(content, PromptOnly):
            # The other columns are for the rewards, so none is left over.
            return self._prompt_only(content, row.shape.as_given(record, content.history.messages), record)
        if isinstance(content, Pair):
            encoded = self._pair(content)
        elif isinstance(content, Rated):
            encoded = self.conversation(content.conversation)
            rating = {"is_good": content.is_good}
            encoded.rows = [[replace(each, details=rating) for each in sequences] for sequences in encoded.rows]
        elif isinstance(content, Pretokenized):
            encoded = self.pretokenized(content)
        else:
            encoded = self.document(content) if isinstance(content, Document) else self.conversation(content)
        if row.shape.detected and any(is_new_leftover(row.shape.leftovers, *each) for each in leftovers):
            encoded.flags |= Flag.NEW_LEFTOVER
        return encoded

    def pretokenized(self, row: Pretokenized) -> EncodedRow:
        size = len(self.tokenizer)
        if not all(0 <= token < size for token in row.ids):
            raise RowError(f"input_ids are not all among this tokenizer's {size:,}; were they made for another model?")
        if not any(row.loss_mask[1:]):
            return EncodedRow(flags=Flag.NO_ANSWER)
        ids, labelled = np.array(row.ids[: self.max_length], np.int32), np.array(row.loss_mask[: self.max_length])
        is_cut = len(ids) < len(row.ids)
        if is_cut and not (self._settings.overflow in ("truncate", "shorten") and labelled[1:].any()):
            return EncodedRow(flags=Flag.TOO_LONG)
        return EncodedRow([[TokenSequence(ids, labelled)]], Flag.TRUNCATED if is_cut else Flag(0))

    def document(self, document: Document) -> EncodedRow:
        leading, eos, overflow = self.vocabulary.leading, self.vocabulary.eos, self._settings.effective_overflow
        splits = overflow in ("stop", "turns")
        if eos is None:
            raise InputError("The tokenizer has no eos_token to end a document with. Set one in tokenizer_config.json.")
        if not document.text.strip():
            return EncodedRow(flags=Flag.EMPTY)
        flags = Flag.SPECIAL_TOKENS if self._special.search(document.text) else Flag(0)
        ids = self._text_ids(document.text, None if splits else self.chunk_length)
        if document.ends and ids[-1:] != [eos]:
            ids.append(eos)
        if len(leading) + len(ids) < 2:
            return EncodedRow(flags=Flag.EMPTY)
        is_one_piece = self._settings.labelling == "pieces"
        if is_one_piece:
            leading, ids = [], leading + ids
        room = self.chunk_length - len(leading)
        cuts = [*range(0, len(ids), room), len(ids)]
        if len(ids) > room:
            if overflow == "drop":
                return EncodedRow(flags=Flag.TOO_LONG)
            flags |= Flag.SPLIT if splits else Flag.TRUNCATED
            if not splits:
                cuts = cuts[:2]
            elif cuts[-1] - cuts[-2] == 1:
                # A token alone has nothing to be predicted from.
                cuts[-2:] = cuts[-2:-1] if is_one_piece else [cuts[-2] - 1, cuts[-1]]
        chunks = [np.array(leading + ids[start:stop], np.int32) for start, stop in pairwise(cuts)]
        return EncodedRow([[TokenSequence(chunk, np.ones(len(chunk), np.bool_))] for chunk in chunks], flags)

    def conversation(self, conversation: Conversation) -> EncodedRow:
        chat, flags = self._chat_for(conversation.variables)
        conversation, notes = self._as_trained(chat, conversation)
        flags |= notes
        messages, tools = conversation.messages, conversation.tools
        wanted = [index for index, trained in enumerate(conversation.trained) if trained]
        if not wanted:
            return EncodedRow(flags=Flag.NO_ANSWER)
        wanted = wanted[-1:] if self._settings.train_on == "last" else wanted
        if self._settings.labelling != "generation":
            return self._in_one_sequence(chat, conversation, wanted, flags)
        overflow = self._settings.effective_overflow
        turns = list(self._reachable_turns(chat, messages, wanted, tools))
        inlines = self._settings.reasoning == "inline"
        turns = [with_thought(messages[at], turn, inlines=inlines) for at, turn in zip(wanted, turns, strict=False)]
        for index, turn in zip(wanted, turns, strict=False):
            flags |= check_answer(messages[index], turn)
        if turns:
            check_context(chat, messages[: wanted[len(turns) - 1]], tools, turns[-1])
        tokenizer = TurnTokenizer(self.vocabulary, self.images, self._enough, chat.merges_with_prompt)
        sequences = tokenizer.sequences(turns)
        fitting = {turn for each in sequences for turn, own in each.turns.items() if own.stop <= self.max_length}
        if len(fitting) < len(wanted):
            flags |= Flag.TRUNCATED
            if overflow in ("stop", "drop"):
                sequences = []
            elif overflow == "turns":
                sequences = tokenizer.sequences([turn for turn in turns if turn in fitting])
        cut = TokenizedTurns.shortened if overflow == "shorten" else TokenizedTurns.labelled
        labelled = [cut(each, self.max_length) for each in sequences]
        row = [each for each in labelled if each.loss_mask.any()]
        if self._settings.train_on == "all":
            label_prompts(row)
        return EncodedRow([row], flags) if row else EncodedRow(flags=Flag.TOO_LONG)

    def _in_one_sequence(self, chat: ChatFormat, row: Conversation, wanted: list[int], flags: Flag) -> EncodedRow:
        """Tokenize a conversation in another trainer's way, which data.labelling names."""
        settings, limit = self._settings, self.max_length
        text, ids, spans, labels = Labeller(chat, self.vocabulary, self.images, settings, row, wanted).labelled()
        for index in wanted:
            flags |= check_answer(row.messages[index], Turn(text, 0, len(text), ()))
        check_context(chat, row.messages[: wanted[-1]], row.tools, Turn(text, len(text), len(text), ()))
        if len(ids) > limit:
            flags |= Flag.TRUNCATED
            if settings.effective_overflow in ("stop", "drop"):
                labels = []
            elif settings.effective_overflow == "turns":
                labels = [each for each in labels if each.stop <= limit]
        whole = TokenizedTurns(ids, spans, dict(enumerate(labels)))
        sequence = whole.shortened(limit) if settings.overflow == "shorten" else whole.labelled(limit)
        if not sequence.labelled_tokens:
            return EncodedRow(flags=Flag.TOO_LONG if Flag.TRUNCATED in flags else Flag.NO_ANSWER)
        if settings.train_on == "all" and settings.labelling != "content":
            sequence.loss_mask[:] = True
            for span in sequence.spans:
                sequence.loss_mask[span.start : span.stop] = False
        return EncodedRow([[sequence]], flags)

    def _pair(self, pair: Pair) -> EncodedRow:
        """Tokenize a preference pair as two sequences. Drop it if the sides are equal or either is unusable."""
        if pair.chosen.messages == pair.rejected.messages:
            return EncodedRow(flags=Flag.SAME_ANSWERS)
        shortens = self._settings.overflow == "shorten"
        encoder = self._unlimited() if shortens else self
        first, second = sides = [encoder.conversation(side) for side in (pair.chosen, pair.rejected)]
        if dropped := next((side for side in sides if not side.rows), None):
            return dropped
        row = [*first.rows[0], *second.rows[0]]
        if len(row) > 2:
            raise RowError("an answer has several turns, and the chat template cannot show them in one sequence")
        flags = first.flags | second.flags
        if self._settings.labelling == "turns":
            # If one answer merges with the prompt's last token, TRL counts that token to both answers.
            start = min(side.prompt_length for side in row)
            for side in row:
                side.loss_mask[start : side.prompt_length] = True
        if shortens and max(map(len, row)) > self.max_length:
            row, flags = shortened_pair(row, self.max_length), flags | Flag.TRUNCATED
        if not row or np.array_equal(row[0].ids, row[1].ids):
            return EncodedRow(flags=Flag.TOO_LONG if Flag.TRUNCATED in flags else Flag.SAME_ANSWERS)
        return EncodedRow([row], flags)

    def _prompt_only(self, row: PromptOnly, given: str | list[MessageDict], record: Record) -> EncodedRow:
        """Encode a prompt, with no loss. An overlong one is dropped, since truncating would change the question."""
        prompt, flags = self._unlabelled(row.history)
        if len(prompt) > self.max_length:
            return EncodedRow(flags=Flag.TOO_LONG)
        reference: list[int] = []
        if row.reference:
            # Through the template, so that it is read back just as the model's answers are.
            for *_, answered in self._unlimited().conversation(with_answer(row.history, row.reference)).rows:
                reference = answered.ids[answered.loss_mask].tolist()
        details = {"prompt": given, "reference": reference, "columns": printable_columns(record)}
        return EncodedRow([[replace(prompt, details=details)]], flags)

    def _unlimited(self) -> "Encoder":
        encoder = copy(self)
        encoder.max_length = MAX_ROW_BYTES
        return encoder

    @property
    def _enough(self) -> int | None:
        """Return how many of a conversation's first tokens can be kept, or None if later ones can be too."""
        return None if self._settings.overflow == "shorten" else self.max_length

    def _text_ids(self, text: str, enough: int | None) -> list[int]:
        """Encode raw text without a leading BOS, even if the text itself starts with one."""
        ids: list[int] = self.vocabulary.encode(text, enough).ids
        leading = self.vocabulary.leading
        return ids[len(leading) :] if ids[: len(leading)] == leading else ids

    def _unlabelled(self, history: Conversation, room: int | None = None) -> tuple[TokenSequence, Flag]:
        """Tokenize a conversation followed by the generation prompt, with no token in the loss."""
        chat, flags = self._chat_for(history.variables)
        whole, notes = self._as_trained(chat, with_answer(history, ANSWERED))
        text, in_text = self.images.expand(*chat.prompt(whole.messages[:-1], whole.tools))
        encoded = self.vocabulary.encode(text, room or self.max_length)
        ids, spans = np.array(encoded.ids, np.int32), self.images.token_spans(in_text, encoded)
        return TokenSequence(ids, np.zeros(len(ids), np.bool_), spans=spans), flags | notes

    def _chat_for(self, variables: dict[str, Any]) -> tuple[ChatFormat, Flag]:
        """Return the chat renderer for a row's own template variables, and a flag if the template ignores any."""
        if not variables:
            return self.chat, Flag(0)
        used = {name: value for name, value in variables.items() if self.chat.renderer.reads(name)}
        unused = variables.keys() - used.keys()
        flags = Flag.LOST_DOCUMENTS if "documents" in unused else Flag.LOST_VARIABLES if unused else Flag(0)
        documents = used.pop("documents", None)
        chat = self._chat_under(json.dumps(used, sort_keys=True, default=str)) if used else self.chat
        return chat.with_documents(documents) if documents else chat, flags

    def _probed_chat(self, variables_json: str) -> ChatFormat:
        variables = {**(self._settings.template_args or {}), **json.loads(variables_json)}
        try:
            return ChatFormat(self.tokenizer, self.vocabulary, self._settings.template_date, variables)
        except InputError as error:
            raise RowError(f"its chat_template_kwargs cannot be used. {error}".rstrip(".")) from None

    def _as_trained(self, chat: ChatFormat, conversation: Conversation) -> tuple[Conversation, Flag]:
        """Prepare a conversation for rendering: apply data.system and data.reasoning, and mask out empty answers."""
        messages, flags = conversation.messages, Flag(0)
        self.images.check_supported(messages)
        if self._settings.reasoning == "strip":
            messages = [message.without_reasoning() for message in messages]
        marked = list(zip(messages, conversation.trained, strict=True))
        if self._settings.train_on == "all" and any(each.role == "assistant" and not wanted for each, wanted in marked):
            raise RowError("an answer in it is not to be trained, but data.train_on=all trains every token")
        trained = [wanted and not each.is_blank for each, wanted in marked]
        if not any(trained):
            return Conversation(messages, trained), flags
        texts = "\n".join(text for message in messages for text in message.texts())
        if self._control.search(texts):
            if self._settings.control_tokens == "text":
                messages = [message.with_texts(self._as_text) for message in messages]
            elif self._settings.control_tokens is None:
                flags |= Flag.CONTROL_TOKENS
        elif self._special.search(texts.replace("<think>", "").replace("</think>", "")):
            flags |= Flag.SPECIAL_TOKENS
        if self._settings.system and not any(message.role == "system" for message in messages):
            messages, trained = [Message.of("system", self._settings.system), *messages], [False, *trained]
        conversation = Conversation(messages, trained, conversation.tools)
        if self._settings.labelling != "generation":
            flags |= Flag.LOST_TOOLS if conversation.tools and not chat.dialect.has_tools else Flag(0)
        elif chat.dialect.rewrites(conversation):
            conversation, flags = chat.dialect.with_tools_as_text(conversation), flags | Flag.TOOLS_AS_TEXT
        if conversation.trained[0]:
            conversation.trained[0], flags = False, flags | Flag.UNPROMPTED
        return conversation, flags

    @cached_property
    def _control(self) -> re.Pattern[str]:
        """A regex for the tokens that begin and end turns and texts, which a message must not be able to give."""
        # Not every model marks its role tokens as special. <think> is at home in an answer.
        emitted = [self.vocabulary.added[number] for number in self.vocabulary.added_in(self.chat.plain_sample())]
        ends = {self.tokenizer.bos_token, self.tokenizer.eos_token, *self.chat.terminators}
        return any_of({*emitted, *ends.intersection(self.vocabulary.added.values())} - {"<think>", "</think>"})

    def _as_text(self, text: str) -> str:
        return self._control.sub(lambda token: token[0][0] + TOKEN_BREAK + token[0][1:], text)

    def _reachable_turns(
        self, chat: ChatFormat, messages: list[Message], wanted: list[int], tools: Any
    ) -> Iterator[Turn]:
        """Render the assistant turns at the indices `wanted`, stopping early once they begin past the length limit."""
        # Each turn renders the whole history again, which is slow for a long conversation.
        check_from = 4 * self.max_length
        for turn in chat.turns(messages, wanted, tools):
            if self._enough and turn.start > check_from:
                if len(self.vocabulary.encode(turn.text[: turn.start], self.max_length).ids) > self.max_length:
                    return
                check_from = turn.start * 3 // 2
            yield turn


def open_encoder(
    files: ModelFiles,
    model: ModelSettings,
    template: str | None,
    data: DataSettings,
    max_length: int,
    has_chat: bool,
    images: ImageSetup | None = None,
    chunk_length: int | None = None,
) -> tuple[Encoder, bool]:
    """Load a model's tokenizer as a row encoder. Also return whether its chat template or vocabulary was changed."""
    enforce_facts(data, {CONVERSATIONS: has_chat}, "data")
    enforce_facts(model, {CONVERSATIONS: has_chat}, "model")
    tokenizer = load_tokenizer(files, model.trust_remote_code)
    own = tokenizer.chat_template, len(tokenizer)
    if template is not None:
        use_template(tokenizer, template)
    add_own_tokens(tokenizer, model)
    encoder = Encoder(tokenizer, data, max_length, model.own_tokens, images, chunk_length)
    # Probing the template here refuses an unusable one before any row is read.
    shows_date = has_chat and encoder.chat.renderer.shows_date
    variables = [name for name in data.template_args or {} if encoder.chat.renderer.reads(name)]
    enforce_facts(data, {TEMPLATE_DATE: shows_date, TEMPLATE_VARIABLES: variables}, "data")
    return encoder, (tokenizer.chat_template, len(tokenizer)) != own


def with_answer(history: Conversation, answer: Message) -> Conversation:
    """Append an assistant message to a conversation, and mark it as the only message to train on."""
    return replace(history, messages=[*history.messages, answer], trained=[False] * len(history.messages) + [True])
