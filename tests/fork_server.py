"""Starts Python processes that have torch and transformers imported already, which saves each about seven seconds.

A server imports the libraries once and forks for each process. The fork is adopted by the test's process, so pipes,
signals, exit statuses and process trees work as usual. Python processes that it starts in turn, such as torchrun and
its workers, are forks too. This needs Linux; elsewhere, processes start as usual.

A fork cannot show what happens before or during those imports. Use `subprocess.Popen` to test that.
"""

import atexit
import ctypes
import gc
import importlib
import inspect
import os
import pickle
import runpy
import signal
import socket
import subprocess
import sys
import threading
import traceback
from contextlib import suppress
from functools import cache
from pathlib import Path

_PRELOADED = (
    "torch.distributed.run",
    "torch.distributed.fsdp",
    "transformers.models.llama.modeling_llama",
    "transformers.models.auto.tokenization_auto",
    "peft.tuners.lora.bnb",
    "ftpipe.cli.main",
    "ftpipe.backends.torch.backend",
    "ftpipe.reports.html_report",
)
# Python and the preloaded libraries read these once, so a process with other values cannot be a fork.
_READ_AT_IMPORT = ("PYTHON", "HF_HOME", "HF_ENDPOINT", "HF_HUB_OFFLINE", "HF_MODULES_CACHE", "CUDA_")
_ROOT = str(Path(__file__).resolve().parent.parent)
_PR_SET_CHILD_SUBREAPER = 36
_execute_child = subprocess.Popen._execute_child


def with_checkout(environment):
    """Return the environment with this checkout first on Python's path, so that it is what gets tested."""
    others = [path for path in environment.get("PYTHONPATH", "").split(os.pathsep) if path not in ("", _ROOT)]
    return {**environment, "PYTHONPATH": os.pathsep.join([_ROOT, *others])}


_ENVIRONMENT = with_checkout(os.environ)


def skip_disk_syncs():
    """A tiny run syncs some 80 files to the disk, and no test needs them to outlast a power cut."""
    # This still refuses a closed descriptor.
    os.fsync = os.fstat


class ForkedPopen(subprocess.Popen):
    def _execute_child(self, *arguments):
        _start(self, arguments, _fork_from_server)


def run_forked(command, env=None, **options):
    """Like `subprocess.run` with text captured, and with this checkout on Python's path."""
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with ForkedPopen(command, env=with_checkout(env or os.environ), text=True, **pipes, **options) as process:
        try:
            output = process.communicate()
        finally:
            process.kill()
    return subprocess.CompletedProcess(command, process.returncode, *output)


def _start(process, arguments, fork):
    """Stand in for `Popen._execute_child`, and use `fork` wherever that gives the same process."""
    given = inspect.signature(_execute_child).bind(process, *arguments).arguments
    environment = dict(os.environ if given["env"] is None else given["env"])
    command = [] if isinstance(given["args"], str) else [*map(str, given["args"])]
    is_python = command[:1] == [sys.executable] and not given["pass_fds"] and not given["preexec_fn"]
    # A simulated card checks the order of imports, which a fork has behind it.
    is_alike = _read_at_import(environment) == _read_at_import(_ENVIRONMENT) and "SIMULATED_CARD" not in environment
    if sys.platform != "linux" or not is_python or not is_alike:
        return _execute_child(process, *arguments)
    ends = [given[name] for name in ("p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite")]
    streams = [number if end == -1 else end for number, end in enumerate([ends[0], ends[3], ends[5]])]
    request = command[1:], environment, str(Path(given["cwd"] or ".").absolute()), given["start_new_session"]
    process.pid = fork(request, streams)
    process._child_created = True
    process._close_pipe_fds(*ends)


def _read_at_import(environment):
    return {name: value for name, value in environment.items() if name.startswith(_READ_AT_IMPORT)}


@cache
def _server():
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with theirs:
        # It ends when our end closes. Its own session keeps Ctrl-C from it.
        command = [sys.executable, "-m", __name__]
        return ours, subprocess.Popen(command, cwd=_ROOT, env=_ENVIRONMENT, stdin=theirs, start_new_session=True)


def _fork_from_server(request, streams):
    connection, prctl = _server()[0], ctypes.CDLL(None).prctl
    # The server forks twice and ends the process in between, whose orphan falls to us.
    prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        socket.send_fds(connection, [pickle.dumps(request)], streams)
        answer = connection.recv(32)
    finally:
        prctl(_PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)
    assert answer, "the fork server has ended"
    return int(answer)


def _fork_from_here(request, streams):
    if pid := os.fork():
        return pid
    atexit._clear()
    _become(request, streams)


def _serve():
    from ftpipe.models.library_setup import quiet_libraries

    skip_disk_syncs()
    gc.disable()
    with quiet_libraries(verbose=False):
        for name in _PRELOADED:
            importlib.import_module(name)
    gc.freeze()
    gc.enable()
    subprocess.Popen._execute_child = lambda process, *arguments: _start(process, arguments, _fork_from_here)
    connection = socket.socket(fileno=os.dup(0))
    while (received := socket.recv_fds(connection, 1 << 20, 3))[0]:
        (request, streams), (pid_reader, pid_writer), (gate, gate_writer) = received[:2], os.pipe(), os.pipe()
        if not (between := os.fork()):
            if pid := os.fork():
                os.write(pid_writer, str(pid).encode())
                os._exit(0)
            # Wait to be adopted.
            os.close(gate_writer)
            os.read(gate, 1)
            _become(pickle.loads(request), streams)
        os.waitpid(between, 0)
        connection.send(os.read(pid_reader, 32))
        for number in (*streams, pid_reader, pid_writer, gate, gate_writer):
            os.close(number)
    os._exit(0)


def _become(request, streams):
    """Turn a fork into the process that was asked for. This never returns."""
    status = 1
    try:
        arguments, environment, folder, new_session = request
        gc.freeze()
        if new_session:
            os.setsid()
        _take_streams(streams)
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        os.chdir(folder)
        os.environ.clear()
        os.environ.update(environment)
        _run_python([each for each in arguments if each != "-u"])
        status = 0
    except SystemExit as end:
        status = end.code or 0
        if not isinstance(status, int):
            print(status, file=sys.stderr)
            status = 1
    except BaseException:
        traceback.print_exc()
    finally:
        for last in (threading._shutdown, atexit._run_exitfuncs, sys.stdout.flush, sys.stderr.flush):
            with suppress(BaseException):
                last()
        os._exit(status)


def _take_streams(streams):
    for number, copy in enumerate([*map(os.dup, streams)]):
        os.dup2(copy, number)
    # Inherited objects may still close their descriptors, so the numbers must not be given out again.
    nothing = os.open(os.devnull, os.O_RDWR)
    for number in {int(path.name) for path in Path("/proc/self/fd").iterdir()} - {0, 1, 2, nothing}:
        os.dup2(nothing, number, inheritable=False)
    sys.stdin = sys.__stdin__ = open(0, closefd=False)  # noqa: SIM115
    sys.stdout = sys.__stdout__ = open(1, "w", closefd=False)  # noqa: SIM115
    sys.stderr = sys.__stderr__ = open(2, "w", 1, errors="backslashreplace", closefd=False)  # noqa: SIM115


def _run_python(arguments):
    if arguments[0] == "-m":
        sys.argv, sys.path[0] = arguments[1:], str(Path.cwd())
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    elif arguments[0] == "-c":
        sys.argv, sys.path[0] = ["-c", *arguments[2:]], ""
        exec(arguments[1], {"__name__": "__main__"})
    else:
        sys.argv, sys.path[0] = arguments, str(Path(arguments[0]).parent)
        runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    _serve()
