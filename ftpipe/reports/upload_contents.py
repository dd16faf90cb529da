"""Picks the files of a run's folder that an upload sends, and refuses one that would send what the user held back."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from ftpipe.data.chat.exported_template import system_prompts_in
from ftpipe.data.prompt_format import PromptFormat
from ftpipe.exporters.format import MODEL_CARD, MODEL_FILE, format_named, with_implied
from ftpipe.exporters.hub_upload import Upload, check_push_possible, main_format
from ftpipe.exporters.settings import FORMATS
from ftpipe.pipeline.atomic_files import files_under, from_cwd
from ftpipe.pipeline.digests import Digests
from ftpipe.pipeline.errors import InputError
from ftpipe.reports.redaction import own_texts, texts_of_variables
from ftpipe.runs.context import Context
from ftpipe.runs.run import Run

# So many characters of a prompt in a row show that a file holds it, or what an edit has left of it.
_TELLING_LENGTH = 20
_ESCAPE = re.compile(r"\\+(?:[nrt]|x22|U[0-9a-f]{8})")
_TEMPLATE = "chat_template.jinja"
_GGUF, _MODELFILE = (format_named(name).path for name in ("gguf", "ollama"))


class UploadContents:
    """The exports in a folder, as an upload finds them. Files are named as in that folder."""

    def __init__(
        self, context: Context, folder: Path, prompt_format: PromptFormat, lineage: list[dict[str, Any]]
    ) -> None:
        self._lineage = lineage
        self._context, self._folder, self._prompt_format = context, folder, prompt_format
        self._formats = with_implied(context.config.export.formats)
        self._main = main_format(list(self._formats))
        self._written = Run(folder).record.get("written", {})

    def upload(self, train_key: str, deleted: Iterable[str] = ()) -> Upload:
        """Return the upload of the files that ftpipe wrote and the user kept, under their names on the Hub."""
        root = f"{self._formats[self._main].path}/"

        def on_hub(name: str) -> str:
            return MODEL_CARD if name == self._formats[self._main].card_path else name.removeprefix(root)

        files = {on_hub(name): self._folder / name for name in self.sent}
        withdrawn = [on_hub(name) for name in deleted if self._belongs(name)]
        withholds = bool(self._prompts) and not self._context.config.export.hub_system_prompt
        return Upload(train_key, list(self._formats), files, withdrawn, withholds)

    @property
    def sent(self) -> list[str]:
        return [name for name in self._written if self._belongs(name) and (self._folder / name).is_file()]

    @property
    def left_out(self) -> list[str]:
        """Return the files in the exports' folders that ftpipe did not write."""
        paths = [path for each in self._formats.values() for path in files_under(self._folder / each.path)]
        return [name for path in paths if (name := path.relative_to(self._folder).as_posix()) not in self._written]

    def check_early(self, train_key: str) -> None:
        """Make the checks that need no export. One that is still to be written will hold the prompts."""
        unwritten = [each for each in self._formats.values() if not (self._folder / each.path).exists()]
        templates = [each.path if _has_template(each.path) else f"{each.path}/{_TEMPLATE}" for each in unwritten]
        to_come = dict.fromkeys(templates, self._original) if self._prompt_format.is_chat else {}
        self._check_prompts({**self._texts(), **to_come})
        upload = self.upload(train_key)
        if self._formats[self._main] in unwritten:
            upload.files[MODEL_CARD] = self._folder / MODEL_CARD
        check_push_possible(self._context.config.export, upload)

    def check(self, deleted: Iterable[str]) -> None:
        self._check_edits(deleted)
        self._check_prompts(self._texts())

    def _belongs(self, name: str) -> bool:
        """Return whether a file is part of the upload. Of the cards, only that of the main format is."""
        if name in _cards():
            return name == self._formats[self._main].card_path
        return name.partition("/")[0] in (each.path for each in self._formats.values())

    def _check_prompts(self, texts: Mapping[str, str]) -> None:
        if self._context.config.export.hub_system_prompt:
            return
        # The base, or just the template, may itself be an export.
        base = system_prompts_in(self._template)
        earlier = [_prompts_in(each["recipe"].get("data", {})) for each in self._lineage]
        pieces = {piece for prompt in own_texts([self._prompts, base, earlier]) for piece in _pieces(prompt)}
        if not (base or self._context.config.model.chat_template):
            # What the model's own template says, such as "You are a helpful assistant", is no secret.
            public = _flattened(self._template)
            pieces = {piece for piece in pieces if piece not in public}
        flat = {name: _flattened(text) for name, text in texts.items()}
        if not (holding := [name for name, text in flat.items() if any(piece in text for piece in pieces)]):
            return
        has_arguments = texts_of_variables(self._prompt_format.template_args)
        what = "the system prompt or the text of data.template_args" if has_arguments else "the system prompt"
        if all((self._folder / name).is_file() for name in holding):
            otherwise = f"take it out of {'that file' if len(holding) == 1 else 'those files'} in {self._place}"
        else:
            otherwise = "export without export.hub_repo, take it out of the template, and then upload"
        gguf = f" {self._without_gguf}" if _GGUF in holding else ""
        raise InputError(
            f"export.hub_repo would upload {what}, which anyone who can see the repository could then read in "
            f"{', '.join(holding)}. To upload it, add export.hub_system_prompt=true. To keep it private, "
            f"{otherwise}.{gguf}"
        )

    def _check_edits(self, deleted: Iterable[str]) -> None:
        """Refuse to send a card or a template that still has what the user took out of another format's."""
        edited = {name: self._text_of(name) for name in self._written if self._is_edited(name)}
        edited |= dict.fromkeys(deleted, "")
        for name, text in edited.items():
            if name in _cards():
                twins = [other for other in self.sent if other in _cards()]
            elif _has_template(name) and _words(self._original_of(name)) - _words(text):
                twins = list(filter(_has_template, self.sent))
            else:
                continue
            if untouched := [other for other in twins if other not in edited]:
                editable = [other for other in untouched if other != _GGUF]
                fixes = [f"Make the same change in {', '.join(editable)}."] if editable else []
                fixes += [self._without_gguf] if _GGUF in untouched else []
                raise InputError(
                    f"You changed {name} in {self._place}, but the upload would still hold the original text, in "
                    f"{', '.join(untouched)}. {' '.join(fixes)} Or undo the change: delete {name}, and export once "
                    "without export.hub_repo."
                )

    def _is_edited(self, name: str) -> bool:
        is_watched = name in _cards() or (_has_template(name) and name != _GGUF)
        path = self._folder / name
        return is_watched and path.is_file() and self._context.store.digests.of(path) != self._written[name]

    def _texts(self) -> dict[str, str]:
        """Return the text of each file that is sent and can hold a prompt."""
        names = (name for name in self.sent if name in _cards() or _has_template(name) or name.endswith("config.json"))
        return {name: self._text_of(name) for name in names}

    def _text_of(self, name: str) -> str:
        # A changed GGUF file is restored before any upload, so its template is the one that ftpipe wrote.
        return self._original if name == _GGUF else (self._folder / name).read_text(encoding="utf-8", errors="replace")

    def _original_of(self, name: str) -> str:
        return self._prompt_format.system or "" if name == _MODELFILE else self._original

    @property
    def _original(self) -> str:
        """Return the text that goes into an exported template: the prompts, and training's own template."""
        return "\n".join([*self._prompts, self._template])

    @property
    def _template(self) -> str:
        path = self._prompt_format.tokenizer_folder / _TEMPLATE
        return path.read_text(encoding="utf-8") if path.is_file() else ""

    @property
    def _prompts(self) -> list[str]:
        return own_texts([self._prompt_format.system, texts_of_variables(self._prompt_format.template_args)])

    @property
    def _place(self) -> Path:
        return from_cwd(self._folder.absolute())

    @property
    def _without_gguf(self) -> str:
        others = [name for name, each in self._formats.items() if each.path not in (_GGUF, _MODELFILE)] or ["merged"]
        return f"{_GGUF} cannot be edited; leave it out with 'export.formats=[{','.join(others)}]'."


class UsersChanges:
    """The exported files that the user had changed or deleted when an upload began, which exporting may restore."""

    def __init__(self, folder: Path, digests: Digests) -> None:
        self._folder, self._digests = folder, digests
        self._changed = [name for name in self._exported() if not self._is_as_written(name)]
        # Without its weights or config, an export is no model.
        self.deleted = [
            name
            for name in self._changed
            if not (folder / name).exists()
            and (folder / name).parent.is_dir()
            and not (name in (_GGUF, _MODELFILE) or MODEL_FILE.fullmatch(PurePosixPath(name).name))
        ]

    def delete_again(self) -> None:
        for name in self.deleted:
            (self._folder / name).unlink(missing_ok=True)

    def refuse_restored(self, sent: Collection[str]) -> None:
        if restored := [name for name in self._changed if name in sent and self._is_as_written(name)]:
            places = ", ".join(dict.fromkeys(name.partition("/")[0] for name in restored))
            raise InputError(
                f"Nothing was uploaded: in {from_cwd(self._folder.absolute())}, {places} had been changed or deleted, "
                "and has just been restored. To upload it as it is now, run the same command again. To leave it "
                "out, name the other formats with export.formats=[...]."
            )

    def _exported(self) -> dict[str, str]:
        written = Run(self._folder).record.get("written", {})
        return {name: digest for name, digest in written.items() if name in _cards() or _is_exported(name)}

    def _is_as_written(self, name: str) -> bool:
        return (self._folder / name).is_file() and self._digests.of(self._folder / name) == self._exported()[name]


def _is_exported(name: str) -> bool:
    return name.partition("/")[0] in (format_named(each).path for each in FORMATS)


def _cards() -> list[str | None]:
    return [format_named(name).card_path for name in FORMATS]


def _has_template(name: str) -> bool:
    return _is_exported(name) and (name.endswith(".jinja") or name in (_GGUF, _MODELFILE))


def _prompts_in(data: Mapping[str, Any]) -> list[Any]:
    return [data.get("system"), data.get("template_args")]


def _flattened(text: str) -> str:
    """Return a text without its spacing, quotes and escapes, in which Jinja, Go and YAML differ."""
    return "".join(filter(str.isprintable, re.sub(r"""[\s'"\\]""", "", _ESCAPE.sub("", text))))


def _pieces(prompt: str) -> set[str]:
    flat = _flattened(prompt)
    starts = range(0, max(len(flat) - _TELLING_LENGTH, 0) + 1, _TELLING_LENGTH // 4)
    return {flat[-_TELLING_LENGTH:], *(flat[start : start + _TELLING_LENGTH] for start in starts)} - {""}


def _words(text: str) -> Counter[str]:
    return Counter(re.findall(r"\w+", _ESCAPE.sub(" ", text)))
