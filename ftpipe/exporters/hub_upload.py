"""Uploads exports to the Hugging Face Hub, as one commit."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ftpipe.exporters.format import MODEL_CARD, MODEL_FILE, format_named
from ftpipe.exporters.settings import ExportSettings
from ftpipe.models.hub import is_hub_id
from ftpipe.pipeline.atomic_files import files_under
from ftpipe.pipeline.errors import FtpipeError, InputError, first_line

_LOG_IN = "Run 'hf auth login', or set HF_TOKEN, with a token that may write there."


def check_push_possible(settings: ExportSettings) -> None:
    from huggingface_hub import HfApi, get_token

    api, repo = HfApi(), settings.hub_repo or ""
    if "/" not in repo or not is_hub_id(repo):
        raise InputError(f"export.hub_repo={repo} must be a repository's name with its owner, such as me/my-model.")
    if not get_token():
        raise InputError(f"export.hub_repo={repo} needs a token. {_LOG_IN}")
    with _explained(repo, InputError, "cannot be used"):
        _check_rights(api, repo)
        _check_visibility(api, repo, settings.hub_public)


def main_format(formats: list[str]) -> str:
    """Choose which export format goes into the root folder of the Hub repository."""
    return max(formats, key=lambda name: format_named(name).hub_priority)


def push(settings: ExportSettings, exports: dict[str, Path], card: str) -> str:
    """Upload each format's file or folder, and return the repository's address."""
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

    api, repo, main = HfApi(), settings.hub_repo or "", main_format(list(exports))
    files: dict[str, Path | bytes] = {MODEL_CARD: card.encode()}
    for name, path in exports.items():
        place = Path("" if name == main and path.is_dir() else format_named(name).path)
        for file in files_under(path) if path.is_dir() else [path]:
            files[(place / file.relative_to(path)).as_posix()] = file
    with _explained(repo, FtpipeError, "did not get the exports, which are in the run folder"):
        address = api.create_repo(repo, private=not settings.hub_public, exist_ok=True)
        _check_visibility(api, repo, settings.hub_public)
        earlier = api.list_repo_files(repo) if exports[main].is_dir() else []
        stale = [CommitOperationDelete(name) for name in earlier if MODEL_FILE.fullmatch(name) and name not in files]
        added = [CommitOperationAdd(name, content) for name, content in files.items()]
        api.create_commit(repo, [*stale, *added], commit_message=f"Upload {', '.join(exports)} with ftpipe")
    return str(address)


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


def _check_visibility(api: Any, repo: str, is_public: bool) -> None:
    if api.repo_exists(repo) and bool(api.repo_info(repo).private) == is_public:
        state, fix = ("private", "Remove") if is_public else ("public", "Add")
        raise InputError(
            f"export.hub_repo={repo} exists and is {state}, and ftpipe never changes that. "
            f"{fix} export.hub_public=true, or name another repository."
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
