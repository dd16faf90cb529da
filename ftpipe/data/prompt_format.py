"""Turns rows into prompts, and generated tokens into replies, in the format that a model was trained on."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any, Literal

from ftpipe.data.chat.assistant_turns import ChatFormat
from ftpipe.data.chat.reply_parser import Reply, ReplyFormat
from ftpipe.data.chat.template import ASKED
from ftpipe.data.images import ImageSetup, thumbnails
from ftpipe.data.messages import Conversation, Message, images_in
from ftpipe.data.probe_rows import ProbeRow
from ftpipe.data.rows.records import MAX_ROW_BYTES, RowError, parse_record
from ftpipe.data.rows.row_types import Pretokenized
from ftpipe.data.sequences import Prompt
from ftpipe.data.settings import CHUNK_LENGTH, TEMPLATE_VARIABLES, DataSettings
from ftpipe.data.sources.data_paths import Feed
from ftpipe.data.tokenizer import chosen_template, load_saved_tokenizer, load_tokenizer
from ftpipe.data.tokens.encoder import Encoder, open_encoder, with_answer
from ftpipe.models.files import ModelFiles, tokenizer_fingerprint
from ftpipe.models.settings import CONVERSATIONS, ModelSettings
from ftpipe.pipeline.atomic_files import read_json
from ftpipe.pipeline.cache_store import Store, Task, Work
from ftpipe.pipeline.digests import Watch, digest_of
from ftpipe.pipeline.errors import InputError
from ftpipe.pipeline.unused_settings import enforce_facts

_VERSION = 3
_ROWS_SEARCHED_FOR_A_SYSTEM_PROMPT = 16
# What run.json holds under `tokens`, beside the probe and `has_images`.
_SAVED = "stop_token_ids", "chat_token_ids", "template_is_foreign", "is_chat", "system", "longest"
_PROBE_TEXT = "A river runs past the old stone bridge, and 12 boats wait there until the morning comes. " * 3
_EMPTY_THOUGHT = re.compile(r"^\s*<think>\s*(</think>)?\s*$")
_ROLE_LINE = re.compile(r"^\s*((user|assistant|model)(\n|$)|(User|Assistant):)")


@dataclass(frozen=True, kw_only=True)
class PromptFormat:
    """Encodes prompts and decodes replies with a model's tokenizer, chat template and stop tokens."""

    # With the template in use and any added tokens. For conversations, its EOS is the trained terminator.
    tokenizer_folder: Path
    # The terminators that training labels, the main one first.
    stop_token_ids: list[int]
    # The added tokens that the template emits for the run's rows.
    chat_token_ids: list[int]
    # False for a model that only continues raw text.
    is_chat: bool
    # data.system, else the system prompt that the first training rows have in common.
    system: str | None = None
    template_args: dict[str, Any] = field(default_factory=dict)
    template_date: str = DataSettings.template_date
    # How a prompt that spells a control token is read: as in training if that had any, and otherwise as text.
    control_tokens: Literal["text", "tokens"] = "text"
    # data.labelling, which decides how a class label is tokenized.
    labelling: str = DataSettings.labelling
    # The template is not the model's own, so the model has not seen its tokens in these roles.
    template_is_foreign: bool = False
    # Training wrote tools into the text, since the template cannot show them.
    has_tools_as_text: bool = False
    # data.columns and data.filter, by which the run read its rows.
    columns: dict[str, str] | None = None
    row_filter: dict[str, Any] | None = None

    # The rows that a loaded model must be ready for: their greatest length, a sample, and whether any has an image.
    longest: int = 0
    probe: Sequence[ProbeRow] = ()
    has_images: bool = False

    # The current command sets these four. They are never read from a run folder.
    trust_remote_code: bool = False
    images: ImageSetup = field(default_factory=ImageSetup)
    # Caches the template's markup, so that parsing cached answers needs no transformers.
    store: Store | None = None
    # The tokenizer is read when it is first needed, and must be the one that the command began with.
    watch: Watch = field(default_factory=Watch, compare=False)

    @classmethod
    def from_run(cls, tokenizer_folder: Path, record: Mapping[str, Any], settings: Mapping[str, Any]) -> "PromptFormat":
        """Load the prompt format that a run trained with, from its saved tokenizer, run.json and config.yaml."""
        saved, data = record["tokens"], settings.get("data", {})
        sources = data["path"] if isinstance(data.get("path"), list) else []
        columns = [each.get("columns") for each in (data, *sources) if isinstance(each, dict)]
        return cls(
            tokenizer_folder=tokenizer_folder,
            **{name: saved[name] for name in _SAVED},
            template_args=data.get("template_args") or {},
            template_date=data.get("template_date", cls.template_date),
            control_tokens=data.get("control_tokens") or ("tokens" if record["data"]["control_tokens"] else "text"),
            labelling=data.get("labelling", cls.labelling),
            has_tools_as_text=bool(record["data"]["tools_as_text"]),
            columns=next(filter(None, columns), record.get("assumed_columns")),
            row_filter=data.get("filter"),
            probe=[ProbeRow.from_json(row, tokenizer_folder) for row in saved["probe"]],
            has_images=saved.get("has_images", False),
        )

    @classmethod
    def from_model(cls, files: ModelFiles, model: ModelSettings, data: DataSettings) -> "PromptFormat":
        """Build the prompt format of a model that was not trained by ftpipe, from its tokenizer and the settings."""
        template = chosen_template(model.chat_template)
        own = (read_json(files.tokenizer_folder / "generation_config.json") or {}).get("eos_token_id")

        def build(work: Work) -> dict[str, Any]:
            is_chat = bool(template or load_tokenizer(files, model.trust_remote_code).chat_template)
            encoder, _ = open_encoder(files, model, template, data, MAX_ROW_BYTES, is_chat)
            encoder.tokenizer.save_pretrained(work.folder / "tokenizer")
            found = encoder.special_tokens(lambda rare: rare, has_conversations=is_chat, has_text=True)
            stops = [*found["stop_token_ids"], *([own] if isinstance(own, int) else own or [])]
            probe = encoder.vocabulary.encode(_PROBE_TEXT).ids
            return found | {"stop_token_ids": list(dict.fromkeys(stops)), "is_chat": is_chat, "probe": probe}

        inputs = {"the tokenizer": files.tokenizer_digest, "the chat template": template and digest_of(template)}
        inputs["the stop tokens"] = own
        spec = {"data.template_args": data.template_args, "data.system": data.system}
        entry = files.store.get_or_build(Task("tokenizer", _VERSION, spec, inputs), build)
        return cls(
            tokenizer_folder=entry.folder / "tokenizer",
            **{name: entry.result[name] for name in ("stop_token_ids", "chat_token_ids", "is_chat")},
            system=data.system,
            template_args=data.template_args or {},
            template_date=data.template_date,
            longest=data.max_length or files.within_context(CHUNK_LENGTH),
            probe=[ProbeRow(entry.result["probe"], [0])],
        )

    def to_json(self) -> dict[str, Any]:
        """Serialize this format, to be saved under the key `tokens` in run.json."""
        saved = {name: getattr(self, name) for name in _SAVED} | {"probe": [row.to_json() for row in self.probe]}
        return saved | {"has_images": True} if self.has_images else saved

    @property
    def row_settings(self) -> dict[str, Any]:
        """Return the `data` settings that make new rows be read and rendered like the run's training rows."""
        own = {"system": self.system, "template_args": self.template_args, "filter": self.row_filter}
        return {f"data.{name}": value for name, value in {**own, "columns": self.columns}.items() if value}

    def check_settings(self) -> None:
        """Refuse a system prompt or a template variable that would have no effect."""
        read = [name for name in self.template_args if self.is_chat and self.chat.renderer.reads(name)]
        settings = DataSettings(system=self.system, template_args=dict(self.template_args))
        enforce_facts(settings, {CONVERSATIONS: self.is_chat, TEMPLATE_VARIABLES: read}, "data")

    def encode(
        self,
        row: Conversation | Pretokenized,
        folder: str = ".",
        *,
        label: str | None = None,
        continues: bool = False,
        room: int | None = None,
    ) -> Prompt:
        """Tokenize a row as a prompt for generation. Image paths are relative to `folder`.

        Pass `continues` if the row extends the previous one, to avoid rereading its images. Pass a class `label` to end
        the prompt where that answer would begin in training, before any reasoning block that the template opens.
        A prompt of more than `room` tokens may come back cut short, but still longer than that.
        """
        encoder = self._encoder
        if not continues:
            encoder.images.begin_row(folder)
        if isinstance(row, Pretokenized):
            if not (rows := encoder.pretokenized(row).rows) or all(row.loss_mask[1:]):
                return Prompt.of(row.ids)
            return rows[0][0].split_last_answer()[0]
        if not self.is_chat:
            if row.messages[1:] or images_in(row.messages):
                raise RowError(
                    "the row has several turns, a system prompt or an image, and this model only continues text"
                )
            return encoder.text_prompt(row.messages[0].text, room)
        prompt = encoder.prompt(row, room)
        fits = room is None or len(prompt) <= room
        labelled = self._with_answer(row, label) if label is not None and fits else None
        return labelled[0] if labelled else prompt

    def label_tokens(self, labels: Sequence[str]) -> tuple[tuple[int, ...], ...]:
        """Tokenize each class label as a whole assistant turn, including the stop token."""
        found = []
        for label in labels:
            if not (labelled := self._with_answer(Conversation([ASKED], [False]), label)):
                problem = f"The chat template cannot show the label {label!r} as an answer."
                raise InputError(f"{problem} Remove or rename it.")
            found.append(tuple(labelled[1]))
        return tuple(found)

    def parse(self, token_ids: Sequence[int]) -> Reply:
        """Split generated tokens into the answer, its reasoning and its tool calls."""
        written, has_ended = self._without_stop(token_ids)
        return replace(self.markup.read(written, is_cut_off=not has_ended), written=written)

    def decode(self, token_ids: Sequence[int]) -> str:
        return str(self._decoder.decode(list(token_ids), skip_special_tokens=False))

    def decode_answer(self, token_ids: Sequence[int]) -> str:
        """Decode generated tokens without the stop token, adding an ellipsis if the answer was cut off."""
        written, has_ended = self._without_stop(token_ids)
        return written if has_ended else written + "…"

    def shown(self, prompt: Prompt) -> dict[str, Any]:
        """Return the text of a prompt's last message and thumbnails of its images, for display in a report."""
        markers = {*self.chat_token_ids, *self.special_token_ids}
        runs = [list(run) for is_marker, run in groupby(prompt.ids, markers.__contains__) if not is_marker]
        texts = [_EMPTY_THOUGHT.sub("", _ROLE_LINE.sub("", self.decode(run))).strip() for run in runs]
        return {"prompt": next((text for text in reversed(texts) if text), ""), **thumbnails(prompt.spans)}

    def token_names(self, token_ids: Sequence[int]) -> list[str]:
        return [self._decoder.id_to_token(token) or "" for token in token_ids]

    @property
    def special_token_ids(self) -> set[int]:
        return {number for number, token in self._decoder.get_added_tokens_decoder().items() if token.special}

    @property
    def vocabulary_size(self) -> int:
        return int(self._decoder.get_vocab_size())

    @property
    def tokenizer(self) -> Any:
        return self._encoder.tokenizer

    @property
    def chat(self) -> ChatFormat:
        return self._encoder.chat

    @cached_property
    def markup(self) -> ReplyFormat:
        """Return the delimiters that the chat template puts around answers, reasoning and tool calls."""
        if not self.is_chat:
            return ReplyFormat()
        if not self.store:
            return ReplyFormat.of(self.chat)
        with self.watch.reading():
            tokenizer = tokenizer_fingerprint(self.tokenizer_folder, self.store)
        question = ["reply format", _VERSION, tokenizer, self.template_args, self.template_date]
        return ReplyFormat(**self.store.memoize(question, lambda: asdict(ReplyFormat.of(self.chat))))

    @cached_property
    def _encoder(self) -> Encoder:
        with self.watch.reading():
            tokenizer = load_saved_tokenizer(self.tokenizer_folder, self.trust_remote_code)
        names = "system", "template_args", "template_date", "control_tokens"
        settings = DataSettings(**{name: getattr(self, name) for name in names})
        # Of the other labellings, only this one changes an answer's tokens.
        settings = replace(settings, labelling="pieces") if self.labelling == "pieces" else settings
        return Encoder(tokenizer, settings, MAX_ROW_BYTES, images=self.images)

    @cached_property
    def _decoder(self) -> Any:
        from tokenizers import Tokenizer

        with self.watch.reading():
            return Tokenizer.from_file(str(self.tokenizer_folder / "tokenizer.json"))

    def _with_answer(self, history: Conversation, answer: str) -> tuple[Prompt, list[int]] | None:
        answered = with_answer(history, Message.of("assistant", answer))
        return self._encoder.prompt_and_answer(answered, len(history.messages))

    def _without_stop(self, token_ids: Sequence[int]) -> tuple[str, bool]:
        """Return the text before the stop token, and whether a stop token was found."""
        has_ended = bool(token_ids) and token_ids[-1] in self.stop_token_ids
        return self.decode(token_ids[:-1] if has_ended else token_ids), has_ended


def common_system(feed: Feed, target: int | None) -> str | None:
    """Return the system prompt that all of the first training rows have, or None if they differ or have none."""
    prompts = set()
    limits = _ROWS_SEARCHED_FOR_A_SYSTEM_PROMPT, target, feed.length
    for row in feed.read(0, min(filter(None, limits))):
        with suppress(RowError):
            first = getattr(row.shape.read(parse_record(row.payload)), "messages", [])[:1]
            prompts.add(next((each.text for each in first if each.role == "system" and not each.images), None))
    return prompts.pop() if len(prompts) == 1 else None
