"""Windows' rules for files and processes, enforced on Linux for whatever goes through Python."""

import builtins
import errno
import fcntl
import io
import os
import re
import signal
import stat
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

_FORBIDDEN_NAME = re.compile(r'[<>:"\\|?*\x00-\x1f]|[. ]$|^(con|prn|aux|nul|com\d|lpt\d)(\.|$)', re.IGNORECASE)
_ABSENT = {
    signal: ("SIGHUP", "SIGKILL", "SIGUSR1", "SIGUSR2", "SIGPIPE", "SIGALRM"),
    os: ("fork", "killpg", "setsid", "set_blocking", "sched_getaffinity", "sched_setaffinity"),
}
_ACCESS_DENIED, _SHARING_VIOLATION, _NO_PRIVILEGE = 5, 32, 1314


def _held_under(place, process):
    """What a process has open or mapped, at this path or below it."""
    paths = []
    with suppress(OSError):
        maps = os.fsdecode(Path(f"/proc/{process}/maps").read_bytes())
        paths += re.findall(f"{re.escape(place)}.*", maps) if place in maps else []
        for descriptor in Path(f"/proc/{process}/fd").iterdir():
            with suppress(OSError):
                paths.append(str(descriptor.readlink()))
    # filelock locks in another way on Windows.
    return [path for path in paths if f"{path}/".startswith(f"{place}/") and not path.endswith(".lock")]


def _refusal(number, *paths):
    error = PermissionError(errno.EACCES, f"[WinError {number}]", paths[0], None, *paths[1:])
    error.winerror = number
    return error


class _Rules:
    def __init__(self, root):
        self._root = f"{root.resolve()}/"
        self._os = {name: getattr(os, name) for name in ("fsync", "replace", "unlink", "mkdir", "symlink")}
        self._open, self._start = io.open, subprocess.Popen.__init__
        self._processes = [os.getpid()]

    def _inside(self, path, dir_fd=None):
        """The path in full, or None where the rules do not reach."""
        if isinstance(path, int) or str(path).startswith("/proc/"):
            return None
        path = Path("" if dir_fd is None else f"/proc/self/fd/{dir_fd}", os.fsdecode(path))
        full = str(path.parent.resolve() / path.name)
        return full if full.startswith(self._root) else None

    def _check_name(self, path):
        if self._inside(path) and _FORBIDDEN_NAME.search(Path(os.fsdecode(path)).name):
            raise OSError(errno.EINVAL, "Invalid argument", path)

    def _is_busy(self, path, dir_fd=None):
        full = self._inside(path, dir_fd)
        if not full or not os.path.lexists(full):
            return False
        return any(not Path(each).is_dir() for process in self._processes for each in _held_under(full, process))

    def _is_read_only(self, path, dir_fd=None):
        full = self._inside(path, dir_fd)
        return bool(full) and Path(full).is_file() and not Path(full).stat().st_mode & stat.S_IWUSR

    def open(self, file, mode="r", buffering=-1, encoding=None, errors=None, newline=None, *more, **options):
        if self._inside(file):
            self._check_name(file)
            writes = bool(set(mode) & set("wax+"))
            if writes and self._is_read_only(file):
                raise PermissionError(errno.EACCES, "Permission denied", file)
            if "b" not in mode:
                encoding = "cp1252" if encoding in (None, "locale") else encoding
                newline = "\r\n" if writes and newline is None else newline
        return self._open(file, mode, buffering, encoding, errors, newline, *more, **options)

    def fsync(self, descriptor):
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            raise OSError(errno.EBADF, "Bad file descriptor")
        self._os["fsync"](descriptor)

    def rename(self, source, target):
        if self._inside(target) and os.path.lexists(target):
            raise FileExistsError(errno.EEXIST, "Cannot create a file when that file already exists", source)
        self.replace(source, target)

    def replace(self, source, target):
        self._check_name(target)
        is_folder = self._inside(target) and Path(target).is_dir()
        if is_folder or self._is_read_only(target) or self._is_busy(source) or self._is_busy(target):
            raise _refusal(_ACCESS_DENIED, str(source), str(target))
        self._os["replace"](source, target)

    def unlink(self, path, *, dir_fd=None):
        if self._is_read_only(path, dir_fd):
            raise _refusal(_ACCESS_DENIED, str(path))
        if self._is_busy(path, dir_fd):
            raise _refusal(_SHARING_VIOLATION, str(path))
        self._os["unlink"](path, dir_fd=dir_fd)

    def mkdir(self, path, *more, **options):
        self._check_name(path)
        self._os["mkdir"](path, *more, **options)

    def symlink(self, source, target, *more, **options):
        if self._inside(target):
            raise _refusal(_NO_PRIVILEGE, str(source), str(target))
        self._os["symlink"](source, target, *more, **options)

    def start(self, process, *arguments, **options):
        assert not options.get("pass_fds") and not options.get("preexec_fn"), "not supported on Windows"
        self._start(process, *arguments, **options)
        self._processes.append(process.pid)


@contextmanager
def windows_rules(root):
    """Make the files under `root` behave as on Windows, and take away the signals and functions that it lacks."""
    rules = _Rules(root)
    with pytest.MonkeyPatch.context() as patch:
        for name in ("fsync", "rename", "replace", "unlink", "mkdir", "symlink"):
            patch.setattr(os, name, getattr(rules, name))
        patch.setattr(os, "remove", rules.unlink)
        patch.setattr(os, "linesep", "\r\n")
        patch.setattr(io, "open", rules.open)
        patch.setattr(builtins, "open", rules.open)
        patch.setattr(subprocess.Popen, "__init__", lambda *arguments, **options: rules.start(*arguments, **options))
        for module, names in _ABSENT.items():
            for name in names:
                patch.delattr(module, name)
        yield
