"""Recognizes Hugging Face Hub ids, and turns the Hub's errors into advice."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ftpipe.pipeline.errors import FtpipeError, InputError, first_line

# The Hub allows a name 96 characters.
_HUB_ID = re.compile(r"(?:[A-Za-z0-9][\w.-]{0,95}/)?[A-Za-z0-9][\w.-]{0,95}", re.ASCII)
_FILE_ENDING = re.compile(r"\.(jsonl?|ndjson|[ct]sv|parquet|arrow|txt|md|gz|zstd?|jinja2?|j2|xlsx?)$", re.IGNORECASE)


def is_hub_id(name: str) -> bool:
    return bool(_HUB_ID.fullmatch(name)) and not _FILE_ENDING.search(name)


@contextmanager
def explain_hub_failures(key: str, name: str) -> Iterator[None]:
    from huggingface_hub import errors

    page = f"https://huggingface.co/{'datasets/' if key.startswith('data') else ''}{name}"
    try:
        yield
    except FtpipeError:
        raise
    except Exception as error:
        causes = _causes(error)
        # `datasets` hides a failed request behind "Couldn't find any data file". Its context also has harmless 404s.
        statuses, hidden = _statuses(causes), _statuses(_causes(error, with_context=True))
        # `datasets` drops the cause and keeps only its own words.
        is_gated = any(isinstance(cause, errors.GatedRepoError) for cause in causes) or "is a gated" in str(error)
        if 429 in hidden:
            advice = (
                "cannot be fetched now: the Hub has had too many requests from here (429). Wait a few minutes and run "
                "the command again, or raise the limit by logging in: run 'hf auth login' or set HF_TOKEN."
            )
        elif hidden & {500, 502, 503, 504}:
            advice = f"cannot be fetched now: the Hub has failed ({max(hidden)}). Run the command again later."
        elif is_gated or 403 in statuses:
            advice = f"is gated or closed to you. Ask for access at {page}, then run 'hf auth login' or set HF_TOKEN."
        elif any(isinstance(cause, errors.RevisionNotFoundError) for cause in causes):
            advice = f"has no such revision. Pick a branch, tag or commit from {page}."
        elif statuses & {401, 404} or type(error).__name__ == "DatasetNotFoundError":
            advice = (
                f"is not in {Path.cwd()} and not on the Hub. Check the spelling; "
                "for a private repository, run 'hf auth login' or set HF_TOKEN."
            )
        elif any(_is_network_failure(cause) for cause in causes):
            advice = (
                f"is not in {Path.cwd()}, and the Hub cannot be reached ({first_line(error)[:120]}). "
                "Check the name, the connection and HF_HUB_OFFLINE, or give a local path."
            )
        else:
            raise
        raise InputError(f"{key}={name} {advice}") from error


def _causes(error: BaseException, *, with_context: bool = False) -> list[BaseException]:
    causes = [error]
    while (cause := causes[-1].__cause__ or (causes[-1].__context__ if with_context else None)) and cause not in causes:
        causes.append(cause)
    return causes


def _statuses(causes: list[BaseException]) -> set[int]:
    return {getattr(getattr(cause, "response", None), "status_code", 0) for cause in causes}


def _is_network_failure(error: BaseException) -> bool:
    # By name, since the Hub's client has changed its HTTP library more than once.
    names = {kind.__name__ for kind in type(error).__mro__}
    return bool(names & {"ConnectionError", "HTTPError", "LocalEntryNotFoundError", "OfflineModeIsEnabled"})
