"""Finds a model's files, locally or on the Hub, and fingerprints them. Weights are downloaded only when needed."""

import hashlib
import platform
import re
import shlex
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from ftpipe.models.hub import explain_hub_failures, is_hub_id
from ftpipe.models.settings import HUB_MODEL, ModelSettings
from ftpipe.pipeline.atomic_files import read_json, user_path
from ftpipe.pipeline.cache_store import Store
from ftpipe.pipeline.digests import Watch, digest_of
from ftpipe.pipeline.errors import InputError
from ftpipe.pipeline.progress import Reporter
from ftpipe.pipeline.unused_settings import enforce_facts

_SMALL_FILES = ("*.json", "*.jinja", "*.model", "*.txt", "*.tiktoken", "*.py", "additional_chat_templates/*.jinja")
_WEIGHT_FILES = "model*.safetensors"
_PICKLED_WEIGHTS = re.compile(r"pytorch_model[^/]*\.bin(\.index\.json)?")
_SAFE_WEIGHTS = ("model.safetensors", "model.safetensors.index.json")
_FOR_TOKENIZING = re.compile(r"token|vocab|merges|template|tekken|processor_config|\.(jinja|model)$")
_NOT_FOR_TOKENIZING = ("config.json", "generation_config.json", "model.safetensors.index.json")


@dataclass(frozen=True)
class RunResult:
    """The files of an earlier run's trained model, used as the base model of a new run."""

    digest: str
    tokenizer_folder: Path
    # Until this exists, `ModelFiles.folder` is the folder of that run's base, which has the same architecture.
    merged_folder: Path


@dataclass(frozen=True)
class ModelFiles:
    # A Hub id or an absolute path.
    name: str
    # None for a local folder.
    commit: str | None
    folder: Path
    config: dict[str, Any]
    tokenizer_digest: str
    store: Store
    result: RunResult | None = None
    # Notices if local files change under a command: the model's, and those of a run that was opened on it.
    watch: Watch = field(default_factory=Watch)
    other_tokenizer: Path | None = None
    # The folder in which a run saved the image processor, if that is used in place of the model's own.
    other_processor: Path | None = None
    # Whether its only weights are .bin files.
    is_pickled: bool = False

    @property
    def place(self) -> str:
        """Return the Hub id or folder from which other programs can load this model."""
        return str(self.result.merged_folder) if self.result else self.name

    @property
    def tokenizer_folder(self) -> Path:
        return self.other_tokenizer or (self.result.tokenizer_folder if self.result else self.folder)

    def with_tokenizer(self, folder: Path) -> "ModelFiles":
        """Return a copy of these model files that uses the tokenizer saved in another folder."""
        return replace(self, other_tokenizer=folder, tokenizer_digest=tokenizer_fingerprint(folder, self.store))

    @cached_property
    def weights_digest(self) -> str:
        if self.result:
            return self.result.digest
        if self.commit:
            return self.commit
        weights = filter(Path.is_file, weight_files(self.folder))
        return fingerprint([self.folder / "config.json", *self.folder.glob("*.py"), *weights], self.store)

    @property
    def context_length(self) -> int | None:
        config = self.config.get("text_config", self.config)
        length = config.get("max_position_embeddings") or config.get("n_positions")
        return length if isinstance(length, int) else None

    def within_context(self, length: int) -> int:
        return min(length, self.context_length or length)

    def refuse_pickled(self) -> None:
        if not self.is_pickled:
            return
        source = repr(self.name) + (f", revision={self.commit!r}" if self.commit else "")
        code = (
            "import transformers as t; "
            f"t.AutoModelForCausalLM.from_pretrained({source}).save_pretrained('converted'); "
            f"t.AutoTokenizer.from_pretrained({source}).save_pretrained('converted')"
        )
        quoted = shlex.quote(code) if re.search(r'["$`!\\]', code) else f'"{code}"'
        raise InputError(
            f"model.name={self.name} has only .bin weights, and ftpipe loads no pickled weights, which can run code. "
            f"If you trust them, convert them to safetensors once, then use model.name=converted:\n  python -c {quoted}"
        )

    def with_weights(self, reporter: Reporter) -> Path:
        """Download the weights if they are missing, and return the model's folder."""
        assert not self.result or self.folder == self.result.merged_folder, "a run's result is merged first"
        self.refuse_pickled()
        if not self.commit and (adapter := self.folder / "adapter_config.json").exists():
            raise InputError(
                f"model.name={self.name} holds an adapter beside its weights. transformers would add it to them, and "
                f"other programs would not. Move {adapter} out of the folder, or merge the adapter first."
            )
        if self.commit and not has_weights(self.folder):
            with reporter.progress(f"downloading {self.name}"):
                _download(self.name, self.commit, [_WEIGHT_FILES])
        if not has_weights(self.folder):
            raise InputError(
                f"model.name={self.name} has no complete set of model*.safetensors files. ftpipe loads no pickled "
                "weights (.bin) and no GGUF: load the model in transformers and write it out with save_pretrained."
            )
        return self.folder


def find_model(settings: ModelSettings, store: Store) -> ModelFiles:
    local = user_path(settings.name)
    if local.is_dir():
        enforce_facts(settings, {HUB_MODEL: False}, "model", model=f"the folder {local}")
        name, commit, folder = str(local.resolve()), None, local.resolve()
        listed = [path.name for path in folder.iterdir()]
        _refuse_gguf(settings.name, listed)
        paths = _small_files(folder)
    elif is_hub_id(settings.name):
        # Remembered, so that a cached run needs no network and a resumed one never meets a newer model.
        found = store.memoize(
            ["model", settings.name, settings.revision],
            lambda: _fetch_small_files(settings.name, settings.revision),
            lambda found: all(Path(found["folder"], name).is_file() for name in found["files"]),
        )
        name, folder = settings.name, Path(found["folder"])
        commit, paths = folder.name, [folder / file for file in found["files"]]
        listed = found.get("listed", [])
    else:
        raise InputError(f"model.name={settings.name} is not a folder (looked in {Path.cwd()}) and not a Hub id.")
    small, read = tokenizer_files(folder, paths)
    watch = Watch() if commit else watch_model([*read, folder / "config.json", *weight_files(folder)])
    config = _read_config(folder, settings)
    # A local folder may gain files such as notes.txt, which must change no key.
    tokenizer = fingerprint(small if commit else read, store)
    # The model's type picks the tokenizer's class where the tokenizer's own files name none.
    digest = digest_of([tokenizer, config["model_type"]])
    is_pickled = any(map(_PICKLED_WEIGHTS.fullmatch, listed)) and not {*listed} & {*_SAFE_WEIGHTS}
    return ModelFiles(name, commit, folder, config, digest, store, watch=watch, is_pickled=is_pickled)


def watch_model(paths: Iterable[Path]) -> Watch:
    """Watch those of a model's or a run's files that exist."""
    return Watch(
        [path for path in paths if path.is_file()],
        "changed while it was being read, so ftpipe stops rather than mix two models. Once the files are in place, "
        "run the same command again or, in Python, call ftpipe.load again.",
    )


def tokenizer_files(folder: Path, paths: list[Path] | None = None) -> tuple[list[Path], list[Path]]:
    """Return a model's files other than weights and configs, and the subset of them that a tokenizer may read."""
    small = [path for path in paths or _small_files(folder) if path.name not in _NOT_FOR_TOKENIZING]
    # A model's custom code may read any file.
    has_code = any(path.suffix == ".py" for path in small)
    return small, [path for path in small if has_code or _FOR_TOKENIZING.search(path.name)]


def tokenizer_fingerprint(folder: Path, store: Store) -> str:
    """Fingerprint a folder that holds a saved tokenizer and nothing else."""
    return fingerprint(_small_files(folder), store)


def fetch_same_model(name: str, folder: Path) -> Path:
    """In multi-node training, return this node's folder for the model, downloading the same commit if needed."""
    if has_weights(folder):
        return folder
    if not is_hub_id(name):
        raise InputError(f"model.name={name} is missing on {platform.node()}. Put it at {folder} on every node.")
    # A Hub model's folder is named after its commit.
    return _download(name, folder.name, [*_SMALL_FILES, _WEIGHT_FILES])


def quick_digest(folder: Path) -> str:
    """Hash the size and last megabyte of each weight file, as a fast check that two copies of a model match."""
    digest = hashlib.sha256()
    for path in weight_files(folder):
        with path.open("rb") as file:
            digest.update(b"%d" % file.seek(max(path.stat().st_size - (1 << 20), 0)) + file.read())
    return digest.hexdigest()


def _read_config(folder: Path, settings: ModelSettings) -> dict[str, Any]:
    config = read_json(folder / "config.json")
    if config is None or "model_type" not in config:
        is_peft = (folder / "adapter_config.json").exists()
        hint = " It is an adapter: name the run folder that it came from, or merge it into its base first."
        raise InputError(
            f"model.name={settings.name} is not a transformers model: it has no readable config.json."
            + (hint if is_peft else "")
        )
    if config.get("is_encoder_decoder"):
        raise InputError(f"model.name={settings.name} is an encoder-decoder. ftpipe trains causal language models.")
    return config


def _fetch_small_files(name: str, revision: str | None) -> dict[str, Any]:
    folder = _download(name, commit_of_config(name, revision), list(_SMALL_FILES))
    listed: list[str] = []
    # A GGUF file holds its own config and tokenizer, so such repositories lack one or both.
    if not (folder / "config.json").is_file() or not any(folder.glob("tokenizer*")):
        listed = _list_files(name, folder.name)
        _refuse_gguf(name, listed)
    elif not any((folder / file).is_file() for file in _SAFE_WEIGHTS):
        # Offline, the small files may be all that is needed.
        with suppress(InputError):
            listed = _list_files(name, folder.name)
    small = [path.relative_to(folder).as_posix() for path in _small_files(folder)]
    return {"folder": str(folder), "files": small, "listed": listed}


def commit_of_config(name: str, revision: str | None) -> str | None:
    """Resolve a revision to a commit by downloading config.json, as transformers does.

    The Hub API is not asked, because a mirror may report a newer commit than the one whose files it has.
    """
    from huggingface_hub import errors, hf_hub_download

    with explain_hub_failures("model.name", name), suppress(errors.EntryNotFoundError):
        return Path(hf_hub_download(name, "config.json", revision=revision)).parent.name
    return revision


def _list_files(name: str, commit: str) -> list[str]:
    from huggingface_hub import list_repo_files

    with explain_hub_failures("model.name", name):
        return list_repo_files(name, revision=commit)


def _refuse_gguf(name: str, files: list[str]) -> None:
    endings = {Path(file).suffix for file in files}
    if ".gguf" in endings and ".safetensors" not in endings:
        raise InputError(f"model.name={name} holds GGUF files, which cannot be trained. Name the model they came from.")


def _download(name: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    with explain_hub_failures("model.name", name):
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns, ignore_patterns=["original/*"]))


def _small_files(folder: Path) -> list[Path]:
    return sorted(path for pattern in _SMALL_FILES for path in folder.glob(pattern))


def weight_files(folder: Path) -> list[Path]:
    index = read_json(folder / "model.safetensors.index.json")
    # transformers prefers the single file too.
    if not index or (folder / "model.safetensors").is_file():
        return [folder / "model.safetensors"]
    return [folder / name for name in sorted(set(index.get("weight_map", {}).values()))]


def has_weights(folder: Path) -> bool:
    return all(path.is_file() for path in weight_files(folder))


def fingerprint(paths: list[Path], store: Store) -> str:
    return digest_of(dict(zip((path.name for path in paths), store.digests.of_each(paths), strict=True)))
