"""Launches this node's workers through torchrun, sends calls to rank 0, and reports any worker that dies.

Run with `python -m`, this module is the child process that hosts torchrun.
"""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NoReturn

import psutil

from ftpipe.backends.settings import EngineSettings
from ftpipe.distributed.rpc import (
    EXITS,
    NODE,
    OUTCOME,
    SHARED_SIGNALS,
    SOCKET,
    Call,
    CallResult,
    ExitStatus,
    Prefetch,
    Relay,
)
from ftpipe.hardware.selection import usable_cores
from ftpipe.pipeline.atomic_files import read_json, write_json
from ftpipe.pipeline.errors import FtpipeError, first_line
from ftpipe.training.signals import StopRequested, deferred_signals

_POLL_SECONDS, _EXIT_SECONDS, _RENDEZVOUS_SECONDS = 0.1, 3.0, 1800


class LaunchedWorkers:
    def __init__(self, engine: EngineSettings, processes: int, node: dict[str, Any], *, verbose: bool) -> None:
        """Configure this node's worker processes without starting them."""
        self._engine, self._processes, self._node, self._verbose = engine, processes, node, verbose
        self._agent: subprocess.Popen[bytes] | None = None
        self._connection: Connection | None = None
        self._is_idle = False
        self._seen: set[psutil.Process] = set()

    def call(self, call: Call, callback: Relay | None = None, prefetch: Prefetch | None = None) -> CallResult:
        connection = self._connection or self._connect()
        self._is_idle = False
        try:
            connection.send(call)
            if prefetch:
                connection.send(prefetch())
            while True:
                self._wait_for(connection)
                if isinstance(message := connection.recv(), CallResult):
                    self._is_idle = True
                    return message
                if callback:
                    callback(message)
        except (EOFError, ConnectionError):
            self._fail()

    def follow(self) -> ExitStatus:
        """On a secondary node, start the workers, wait until node 0 tells them to exit, and return their status."""
        self._start()
        with deferred_signals() as check:
            while not self._has_ended():
                time.sleep(_POLL_SECONDS)
                try:
                    check()
                except StopRequested:
                    self._pass_stop_on()
        return self._outcome()

    def close(self, outcome: ExitStatus) -> None:
        if self._agent is None:
            return
        if self._is_idle and self._engine.nodes > 1:
            with suppress(FtpipeError):
                self.call(Call("dismiss", (outcome,)))
        kill_all([*self._seen, *process_tree(self._agent.pid)])
        self._agent.communicate()
        if self._connection:
            self._connection.close()
        self._agent = self._connection = None
        self._scratch.cleanup()

    def _start(self) -> None:
        self._scratch = tempfile.TemporaryDirectory(prefix="ftpipe-", ignore_cleanup_errors=True)
        self._folder = Path(self._scratch.name)
        write_json(self._folder / NODE, {**self._node, "alone": self._engine.nodes == 1, "verbose": self._verbose})
        command = [sys.executable, "-m", "ftpipe.distributed.launcher", str(self._folder), *self._torchrun_options()]
        environment = self._environment()
        with (self._folder / "log").open("wb") as log:
            output = sys.__stderr__ if self._verbose else log
            # In a separate session, the ranks do not get the terminal's Ctrl-C, and are still there to save.
            self._agent = subprocess.Popen(
                command, env=environment, stdin=subprocess.PIPE, stdout=output, stderr=output, start_new_session=True
            )

    def _torchrun_options(self) -> list[str]:
        engine = self._engine
        options = [f"--nnodes={engine.nodes}", f"--nproc-per-node={self._processes}", f"--log-dir={self._folder}/logs"]
        if engine.nodes == 1:
            # Through a file, since torch's TCP store listens on every interface.
            meeting = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={self._folder}/agents"]
            return [*options, *meeting, "--local-addr=127.0.0.1"]
        meeting = [f"--rdzv-endpoint={engine.rendezvous}", f"--rdzv-conf=timeout={_RENDEZVOUS_SECONDS}"]
        return [*options, *meeting, "--rdzv-backend=static", f"--node-rank={engine.node_rank}"]

    def _environment(self) -> dict[str, str]:
        environment = {"OMP_NUM_THREADS": str(max(len(usable_cores()) // self._processes, 1)), **os.environ}
        if self._engine.nodes == 1 or str(self._engine.rendezvous).startswith(("127.", "localhost:")):
            loopback = "lo" if sys.platform == "linux" else "lo0"
            environment |= {f"{name}_SOCKET_IFNAME": loopback for name in ("GLOO", "NCCL", "HCCL")}
        if self._engine.nodes == 1:
            environment["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
        return environment

    def _connect(self) -> Connection:
        self._start()
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(str(self._folder / SOCKET))
            listener.listen()
            self._wait_for(listener)
            self._connection = Connection(listener.accept()[0].detach())
        self._seen |= set(self._ranks())
        return self._connection

    def _wait_for(self, source: Connection | socket.socket) -> None:
        while not wait([source], _POLL_SECONDS):
            if self._has_ended():
                self._fail()

    def _ranks(self) -> list[psutil.Process]:
        assert self._agent is not None
        with suppress(psutil.Error):
            return psutil.Process(self._agent.pid).children()
        return []

    def _pass_stop_on(self) -> None:
        for rank in self._ranks():
            with suppress(psutil.Error):
                rank.terminate()
        # Workers that have saved and gone leave their outcome, which says more than a bare interrupt.
        if not self._ranks() and not self._has_ended():
            raise KeyboardInterrupt

    def _has_ended(self) -> bool:
        assert self._agent is not None
        return self._agent.poll() is not None or (self._folder / OUTCOME).exists()

    def _fail(self) -> NoReturn:
        outcome = self._outcome()
        raise outcome.as_error() if outcome.status else FtpipeError("The ranks ended before their work was done.")

    def _outcome(self) -> ExitStatus:
        deadline = time.monotonic() + _EXIT_SECONDS
        while not self._has_ended() and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        if told := read_json(self._folder / OUTCOME):
            return ExitStatus(**told)
        again = "Run the same command to continue from the last checkpoint."
        for rank, code in (read_json(self._folder / EXITS) or {}).items():
            if code < 0:
                why = ", most likely for lack of memory" if code == -signal.SIGKILL else ""
                return ExitStatus(1, f"Rank {rank} was killed by {signal.Signals(-code).name}{why}. {again}")
        last_line = (self._folder / "log").read_text(errors="replace").strip().splitlines()[-1:]
        if self._engine.nodes > 1 and (self._folder / EXITS).exists():
            return ExitStatus(1, f"Lost contact with another node; see its output. {again}")
        return ExitStatus(1, f"torchrun ended: {''.join(last_line)[:300] or 'no message'} log_level=debug shows more.")


def process_tree(pid: int) -> list[psutil.Process]:
    with suppress(psutil.Error):
        root = psutil.Process(pid)
        return [root, *root.children(recursive=True)]
    return []


def kill_all(processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.kill()


def supervise_torchrun(folder: Path, arguments: list[str]) -> None:
    """Run torchrun in a thread, and kill its workers as soon as the parent ftpipe process is gone."""
    # A scheduler signals every process. On the main thread torchrun would answer by ending the ranks before they save.
    for number in SHARED_SIGNALS:
        signal.signal(number, lambda number, frame: None)
    threading.Thread(target=_torchrun, args=(folder, arguments), daemon=True).start()
    # The parent holds the other end, and never writes.
    os.read(sys.stdin.fileno(), 1)
    kill_all(process_tree(os.getpid())[1:])
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


def _torchrun(folder: Path, arguments: list[str]) -> None:
    try:
        from torch.distributed import run

        run.main([*arguments, "--module", "ftpipe.distributed.worker_main", str(folder)])
    except Exception as error:
        if failures := getattr(error, "failures", None):
            write_json(folder / EXITS, {rank: failure.exitcode for rank, failure in failures.items()})
        else:
            print(first_line(error), file=sys.stderr, flush=True)
    finally:
        os._exit(0)


if __name__ == "__main__":
    supervise_torchrun(Path(sys.argv[1]), sys.argv[2:])
