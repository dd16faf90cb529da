"""The errors that ftpipe shows without a traceback. Each message says what is wrong, where, and how to fix it."""

import errno
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path

# Windows' error numbers for access denied, sharing violation, lock violation and user-mapped file.
_IN_USE = (5, 32, 33, 1224)
# Windows has numbers of its own: access denied, write-protected, and two for a full disk.
_FROM_WINDOWS = {5: errno.EACCES, 19: errno.EROFS, 39: errno.ENOSPC, 112: errno.ENOSPC}
_MOST_FAULTS = 50
NO_ROOM = errno.ENOSPC, errno.EDQUOT, errno.EFBIG


class FtpipeError(Exception):
    """An expected failure, shown to the user as a message without a traceback."""

    exit_status = 1


class InputError(FtpipeError):
    """Bad config or data, or a missing device or package."""

    exit_status = 2


# Not an Exception, so that it ends a whole sweep.
class Interrupted(KeyboardInterrupt):
    """Raised once training has stopped on request and saved a checkpoint."""


class Faults:
    """Collects the errors in one input, so that they can all be reported at once."""

    def __init__(self) -> None:
        self.found: list[str] = []

    @contextmanager
    def noting(self) -> Iterator[None]:
        """Catch and collect an InputError that the block raises."""
        try:
            yield
        except InputError as error:
            self.found += getattr(error, "faults", [str(error)])

    def raise_any(self) -> None:
        if found := list(dict.fromkeys(self.found)):
            raise _SeveralFaults(found) if found[1:] else InputError(found[0])


class _SeveralFaults(InputError):
    def __init__(self, faults: list[str]) -> None:
        super().__init__(faults)
        self.faults = faults

    def __str__(self) -> str:
        more = [f"And {len(self.faults) - _MOST_FAULTS:,} more."] if self.faults[_MOST_FAULTS:] else []
        return "\n  ".join([f"There are {len(self.faults):,} faults:", *self.faults[:_MOST_FAULTS], *more])


def did_you_mean(word: str, known: Iterable[str]) -> str:
    matches = get_close_matches(word, list(known), n=1)
    return f" Did you mean {matches[0]}?" if matches else ""


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def is_in_use(error: BaseException) -> bool:
    """Return whether this is the error that Windows gives for a file that is open or memory-mapped."""
    return getattr(error, "winerror", None) in _IN_USE


@contextmanager
def explain_write_failures(*folders: Path) -> Iterator[None]:
    """Turn disk-full, file-in-use and permission errors under these folders into messages that suggest a fix."""
    try:
        yield
    except FtpipeError:
        raise
    except Exception as error:
        code = _error_number(error)
        place = getattr(error, "filename", None) or " or ".join(dict.fromkeys(map(str, folders)))
        if code in NO_ROOM:
            raise FtpipeError(
                f"The disk is full: no room to write in {place}. Finished stages and the last checkpoint are intact. "
                "Free some space and run the same command again, or point cache= and output= at a larger disk."
            ) from error
        if is_in_use(error):
            raise FtpipeError(
                f"Cannot replace {getattr(error, 'filename2', None) or place}: it is in use or read-only. "
                "Close the program that has it open, and run the same command again."
            ) from error
        if code in (errno.EACCES, errno.EROFS, errno.ENOTDIR):
            raise InputError(
                f"Cannot use {place}: {first_line(error)}. Fix its permissions, or choose another cache= or output=."
            ) from error
        raise


def _error_number(error: Exception) -> int | None:
    if isinstance(error, OSError) and error.errno:
        return error.errno
    # safetensors reports the system's error in its text only.
    _, found, rest = str(error).partition("(os error ")
    number = rest.partition(")")[0]
    if not (found and number.isdigit()):
        return None
    return _FROM_WINDOWS.get(int(number)) if sys.platform == "win32" else int(number)
