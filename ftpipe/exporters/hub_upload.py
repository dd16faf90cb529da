"""Uploads exports to the Hugging Face Hub, as one commit, unless that would destroy something there."""

import json
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any

from ftpipe.exporters.format import MODEL_CARD, MODEL_FILE, format_named
from ftpipe.exporters.settings import FORMATS, ExportSettings
from ftpipe.models.hub import is_hub_id
from ftpipe.pipeline.atomic_files import read_json
from ftpipe.pipeline.errors import FtpipeError, InputError, first_line

_LOG_IN = "Run 'hf auth login', or set HF_TOKEN, with a token that may write there."
# The title of ftpipe's commits. Those of earlier releases name no run.
_TITLE = re.compile(r"Upload [a-z, ]+?(?: of run (?P<run>[0-9a-f]+))? with ftpipe")
_KEY_LENGTH = 12


@dataclass(frozen=True)
class Upload:
    """The files of one run that go to the Hub."""

    train_key: str
    formats: list[str]
    # Each local file, by its name in the repository.
    files: dict[str, Path]
    # The names of the files that the user deleted, and that an earlier upload may have sent.
    withdrawn: list[str] = field(default_factory=list)
    # Whether the run has a system prompt that the user has not agreed to upload.
    withholds_prompt: bool = False


class _Repository:
    """What a repository holds, and who last changed each file."""

    def __init__(self, api: Any, settings: ExportSettings) -> None:
        from huggingface_hub.hf_api import RepoFile

        self._api, self._settings, self._name = api, settings, settings.hub_repo
        self.commit: str | None = None
        self._files: dict[str, Any] = {}
        if info := api.repo_exists(self._name) and api.repo_info(self._name):
            self.commit = info.sha
            listed = api.list_repo_tree(self._name, recursive=True, expand=True, revision=self.commit)
            self._files = {each.path: each for each in listed if isinstance(each, RepoFile)}
        self._ours = {name for name, each in self._files.items() if _TITLE.fullmatch(each.last_commit.title)}
        if not self._ours and (others := self._files.keys() - {".gitattributes", *self._blank_card()}):
            raise InputError(
                f"export.hub_repo={self._name} holds files that ftpipe did not upload ({_listed(sorted(others))}), and "
                f"ftpipe never replaces those. Name a new or empty repository, as in export.hub_repo={self._name}-2."
            )
        if info:
            self._check_visibility(bool(info.private))

    def files_to_delete(self, upload: Upload) -> list[str]:
        """Return the files that the upload makes stale. Raise if it would replace another run's, or the user's."""
        is_another_run = self._run not in (None, upload.train_key[:_KEY_LENGTH])
        if is_another_run and not self._settings.hub_replace:
            raise InputError(
                f"export.hub_repo={self._name} holds the model of another run. To replace that model, add "
                f"export.hub_replace=true. To keep it, name a new repository, as in export.hub_repo={self._name}-2."
            )
        with_prompt = self._left_with_the_prompt(upload) if upload.withholds_prompt and not is_another_run else []
        has_model_at_root = any(map(MODEL_FILE.fullmatch, upload.files))

        def is_stale(name: str) -> bool:
            if name in with_prompt or (has_model_at_root and MODEL_FILE.fullmatch(name)):
                return True
            is_export = name.partition("/")[0] in (format_named(each).path for each in FORMATS)
            return (is_another_run and is_export) or (
                name in self._ours and (is_another_run or name in upload.withdrawn)
            )

        stale = [name for name in self._files if name not in upload.files and is_stale(name)]
        theirs = self._files.keys() - self._ours if self._ours else set()
        replaced = [name for name, path in upload.files.items() if name in theirs and not self._is_same(name, path)]
        lost = sorted([*replaced, *theirs.intersection(stale)])
        if lost and not self._settings.hub_replace:
            raise InputError(self._changed_on_the_hub(lost, upload))
        return stale

    def _left_with_the_prompt(self, upload: Upload) -> list[str]:
        """Return earlier uploads' other formats, which may hold the system prompt. Raise unless they may go."""
        others = [format_named(name).path for name in FORMATS if name not in upload.formats]
        left = sorted(name for name in self._ours if name.partition("/")[0] in others)
        if left and not self._settings.hub_replace:
            places = ", ".join(dict.fromkeys(name.partition("/")[0] for name in left))
            raise InputError(
                f"export.hub_repo={self._name} would keep {places} from an earlier upload, which may hold the system "
                "prompt. To delete that there, add export.hub_replace=true. To keep it, add "
                "export.hub_system_prompt=true."
            )
        return left

    def card_with_license(self, card: Path) -> Path | bytes:
        """Return the card to send, with the license that was chosen on the Hub unless it has its own."""
        from huggingface_hub import ModelCard

        chosen = self._card().data.to_dict() if MODEL_CARD in self._files else {}
        if "license" not in chosen or (own := ModelCard.load(card, ignore_metadata_errors=True)).data.get("license"):
            return card
        for key in (key for key in chosen if key.startswith("license")):
            own.data[key] = chosen[key]
        return str(own).encode()

    @property
    def _run(self) -> str | None:
        """Return the start of the train key of the run that was uploaded last, if that is known."""
        # A file that two runs have in common keeps the earlier one's commit.
        last = max((self._files[name].last_commit for name in self._ours), key=lambda each: each.date, default=None)
        return title["run"] if last and (title := _TITLE.fullmatch(last.title)) else None

    def _changed_on_the_hub(self, lost: list[str], upload: Upload) -> str:
        problem = f"export.hub_repo={self._name} has changes that were made on the Hub, to {_listed(lost)}."
        advice = "To replace them, add export.hub_replace=true."
        if lost == [MODEL_CARD] and (card := upload.files[MODEL_CARD]).is_file() and card.name == MODEL_CARD:
            command = shlex.join(["hf", "download", str(self._name), MODEL_CARD, "--local-dir", str(card.parent)])
            return f"{problem} {advice} To keep them, first copy them into the run's folder:\n  {command}"
        return f"{problem} {advice} To keep them, copy them into the run's folder, or name a new repository."

    def _is_same(self, name: str, path: Path) -> bool:
        from huggingface_hub.utils.sha import git_hash, sha_fileobj

        there = self._files[name]
        if not path.is_file() or path.stat().st_size != there.size:
            return False
        if there.lfs:
            with path.open("rb") as file:
                return bool(sha_fileobj(file).hex() == there.lfs.sha256)
        return bool(git_hash(path.read_bytes()) == there.blob_id)

    def _blank_card(self) -> list[str]:
        """Return the card's name if it has no text, as when the website has just made it to hold a license."""
        is_alone = self._files.keys() - {".gitattributes"} == {MODEL_CARD}
        return [MODEL_CARD] if is_alone and not self._card().text.strip() else []

    def _card(self) -> Any:
        from huggingface_hub import ModelCard

        path = self._api.hf_hub_download(self._name, MODEL_CARD, revision=self.commit)
        return ModelCard.load(path, ignore_metadata_errors=True)

    def _check_visibility(self, is_private: bool) -> None:
        if is_private == self._settings.hub_public:
            state, fix = ("private", "Remove") if is_private else ("public", "Add")
            raise InputError(
                f"export.hub_repo={self._name} exists and is {state}, and ftpipe never changes that. "
                f"{fix} export.hub_public=true, or name another repository."
            )


def check_push_possible(settings: ExportSettings, upload: Upload | None = None) -> None:
    """Refuse a token or a repository that will not take an upload, or this very one."""
    from huggingface_hub import HfApi, get_token

    api, repo = HfApi(), settings.hub_repo or ""
    if "/" not in repo or not is_hub_id(repo):
        raise InputError(f"export.hub_repo={repo} must be a repository's name with its owner, such as me/my-model.")
    if not get_token():
        raise InputError(f"export.hub_repo={repo} needs a token. {_LOG_IN}")
    with _explained(repo, InputError, "cannot be used"):
        _check_rights(api, repo)
        repository = _Repository(api, settings)
        if upload:
            repository.files_to_delete(upload)


def main_format(formats: list[str]) -> str:
    """Choose which export format goes into the root folder of the Hub repository."""
    return max(formats, key=lambda name: format_named(name).hub_priority)


def push(settings: ExportSettings, upload: Upload) -> str:
    """Upload the files, and return the repository's address."""
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

    api, repo = HfApi(), settings.hub_repo or ""
    title = f"Upload {', '.join(upload.formats)} of run {upload.train_key[:_KEY_LENGTH]} with ftpipe"
    with _explained(repo, FtpipeError, "did not get the exports, which are in the run folder"):
        address = api.create_repo(repo, private=not settings.hub_public, exist_ok=True)
        repository = _Repository(api, settings)
        deleted = [CommitOperationDelete(name) for name in repository.files_to_delete(upload)]
        added = [
            CommitOperationAdd(
                name, repository.card_with_license(path) if name == MODEL_CARD else _without_folders(path)
            )
            for name, path in upload.files.items()
        ]
        # The Hub refuses the commit if anyone has changed the repository since it was looked at.
        api.create_commit(repo, [*deleted, *added], commit_message=title, parent_commit=repository.commit)
    return str(address)


def _without_folders(path: Path) -> Path | bytes:
    """Return a file to send. In an adapter's config, a base outside the project keeps only its name."""
    config = (read_json(path) or {}) if path.name == "adapter_config.json" else {}
    base = PurePath(config.get("base_model_name_or_path") or "")
    if not (base.anchor or ".." in base.parts):
        return path
    return (json.dumps(config | {"base_model_name_or_path": f"./{base.name}"}, indent=2) + "\n").encode()


def _listed(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if names[3:] else "")


def _check_rights(api: Any, repo: str) -> None:
    """Refuse a Hub token that cannot write to `repo`. A fine-grained token's rights cannot be checked early."""
    user = api.whoami()
    role = ((user.get("auth") or {}).get("accessToken") or {}).get("role")
    if role == "read":
        raise InputError(f"export.hub_repo={repo} cannot be used: the token may only read. {_LOG_IN}")
    owners = [each["name"] for each in (user, *user.get("orgs", []))]
    is_own = repo.partition("/")[0].lower() in map(str.lower, owners)
    if role == "write" and not is_own and not api.repo_exists(repo):
        raise InputError(
            f"export.hub_repo={repo} cannot be created with this token. Its owner must be one of: {', '.join(owners)}."
        )


@contextmanager
def _explained(repo: str, kind: type[FtpipeError], outcome: str) -> Iterator[None]:
    try:
        yield
    except FtpipeError:
        raise
    except Exception as error:
        is_refused = getattr(getattr(error, "response", None), "status_code", None) in (401, 403)
        cause = f"the Hub refuses the token. {_LOG_IN}" if is_refused else first_line(error)
        advice = "" if is_refused else " Check the name, the connection and HF_HUB_OFFLINE, and run the command again."
        raise kind(f"export.hub_repo={repo} {outcome}: {cause}{advice}") from error
