"""Runs outside programs such as llama.cpp and Ollama: to completion, or as a private server on loopback."""

import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any

import psutil

from ftpipe.exporters import watchdog
from ftpipe.pipeline.errors import FtpipeError

LOOPBACK = "127.0.0.1"
# Enough to load a very large model from a slow disk.
_PATIENCE_SECONDS = 1800
_TERMINAL_CODES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


def run_program(command: Sequence[str | Path], name: str, advice: str, **options: Any) -> None:
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False, **options
        )
    except OSError as error:
        raise FtpipeError(f"Cannot start {name}: {error.strerror}. {advice}") from None
    if done.returncode:
        raise FtpipeError(f"{name} failed with status {done.returncode}. {advice} It said:\n{last_lines(done.stdout)}")


@dataclass(frozen=True)
class Server:
    name: str
    port: int
    key: str = ""
    host: str = LOOPBACK

    def post(self, route: str, body: dict[str, Any]) -> Any:
        return self._ask("POST", route, json.dumps(body))

    def get(self, route: str) -> Any:
        return self._ask("GET", route)

    def _ask(self, method: str, route: str, body: str | None = None) -> Any:
        try:
            status, answer = self._request(method, route, body)
        except (OSError, HTTPException) as error:
            raise FtpipeError(
                f"{self.name} stopped answering ({error}). Check that the model fits in memory."
            ) from None
        if status != 200:
            raise FtpipeError(f"{self.name} cannot run the exported model. It said:\n{last_lines(answer)}")
        try:
            return json.loads(answer.decode(errors="replace"))
        except ValueError:
            raise FtpipeError(f"{self.name} sent no JSON from {route}, but:\n{last_lines(answer)}") from None

    def answers(self, route: str) -> bool:
        try:
            return self._request("GET", route)[0] == 200
        except (OSError, HTTPException):
            return False

    def _request(self, method: str, route: str, body: str | None = None) -> tuple[int, bytes]:
        # Unlike urllib, this never goes through a proxy.
        with closing(HTTPConnection(self.host, self.port, timeout=_PATIENCE_SECONDS)) as connection:
            headers = {"Content-Type": "application/json", "Authorization": f"Bearer {self.key}"}
            connection.request(method, route, body, headers)
            response = connection.getresponse()
            return response.status, response.read()


@contextmanager
def serving(
    server: Server,
    command: Sequence[str | Path],
    environment: dict[str, str],
    ready_route: str,
    log_file: Path | None = None,
    folder: Path | None = None,
) -> Iterator[subprocess.Popen[bytes]]:
    with (
        log_file.open("w+b") if log_file else tempfile.TemporaryFile() as log,
        subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment, cwd=folder
        ) as process,
        _watchdog(process),
    ):
        try:
            deadline = time.monotonic() + _PATIENCE_SECONDS
            while not server.answers(ready_route):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise FtpipeError(f"{server.name} did not start. It said:\n{last_lines(log.read())}")
                time.sleep(0.02)
            yield process
        finally:
            if process.poll() is None:
                watchdog.kill_tree(psutil.Process(process.pid))


def _watchdog(process: subprocess.Popen[bytes]) -> subprocess.Popen[bytes]:
    # In a session of its own, it outlives the signals that a closing terminal sends.
    command = [sys.executable, watchdog.__file__, str(process.pid)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return int(probe.getsockname()[1])


def environment_without(prefix: str) -> dict[str, str]:
    """Return the environment minus the variables starting with `prefix`, which configure the user's own server."""
    return {name: value for name, value in os.environ.items() if not name.startswith(prefix)}


def threads() -> int:
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return int(limit) if limit.isdigit() else psutil.cpu_count(logical=False) or 1


def last_lines(output: bytes) -> str:
    lines = _TERMINAL_CODES.sub("", output.decode(errors="replace")).splitlines()
    return "\n".join(f"  {line.strip()}" for line in [line for line in lines if line.strip()][-8:])
