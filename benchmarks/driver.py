"""What the driver adds to each step as ranks are added. The ranks are simulated: they take their rows, and sleep."""

import argparse
import pickle
import time
from functools import partial
from multiprocessing import Pipe, Process
from multiprocessing.connection import Connection
from statistics import median
from typing import Any, cast

import numpy as np

from ftpipe.backends.model_job import Job
from ftpipe.data.sequences import Row, TokenSequence
from ftpipe.distributed.driver import RemoteBackend
from ftpipe.distributed.rpc import Call, CallResult, ExitStatus, Prefetch, Relay
from ftpipe.objectives.sft import Sft
from ftpipe.training.loop import Lookahead
from ftpipe.training.micro_batch_planner import plan_step
from ftpipe.training.objective import ExampleSet
from ftpipe.training.schedule import Batches
from ftpipe.training.settings import TrainSettings
from ftpipe.training.step_plan import FAST_PATHS, ExecutionOptions

_LENGTH, _STEPS = 4096, 6


class _RandomRows:
    longest = _LENGTH

    def __len__(self) -> int:
        return 10**6

    def row(self, index: int) -> Row:
        ids = np.random.default_rng(index).integers(128_000, size=_LENGTH, dtype=np.uint32)
        return [TokenSequence(ids, np.arange(_LENGTH) > 0)]

    def lengths(self) -> Any:
        return np.full(len(self), _LENGTH)


class _SimulatedRanks:
    """Calls go through a real socket to another process, which unpacks the largest part as the slowest rank would."""

    def __init__(self, ranks: int, seconds: float) -> None:
        self._execution = ExecutionOptions(16384, False, FAST_PATHS, lockstep=True, ranks=ranks)
        self._connection, theirs = Pipe()
        self._process = Process(target=_serve, args=(theirs, seconds))
        self._process.start()

    def call(self, call: Call, callback: Relay | None = None, prefetch: Prefetch | None = None) -> CallResult:
        if call.method == "open":
            return CallResult((self._execution, False, []))
        self._connection.send(call)
        if prefetch:
            self._connection.send(prefetch())
        return cast(CallResult, self._connection.recv())

    def close(self, outcome: ExitStatus) -> None:
        self._process.kill()


def _serve(driver: Connection, seconds: float) -> None:
    while call := driver.recv():
        if parts := call.arguments[0].parts:
            pickle.loads(max(parts, key=len))
        done = time.perf_counter() + seconds
        if call.has_prefetch:
            pickle.loads(max(driver.recv(), key=len))
        time.sleep(max(done - time.perf_counter(), 0))
        driver.send(CallResult())


def _added(ranks: int, rows: int, seconds: float, *, looks_ahead: bool) -> tuple[float, int]:
    """Return the seconds that a step takes beyond the ranks' own, and the bytes that a rank is sent."""
    workers, data = _SimulatedRanks(ranks, seconds), ExampleSet(_RandomRows(), Sft())
    backend = RemoteBackend(cast(Job, argparse.Namespace(is_teacher=False)), workers)
    lookahead, times = (
        Lookahead(Batches(data.rows, TrainSettings(max_steps=_STEPS + 1, batch_size=rows), 0), data, _STEPS + 1),
        [],
    )
    for step in range(1, _STEPS + 1):
        started = time.perf_counter()
        examples, plan = lookahead.take(step)
        plan = plan or plan_step(examples, data.objective, backend.execution)
        if looks_ahead:
            lookahead.start(step + 1, backend.execution)
            backend.expect(partial(lookahead.plan_of, step + 1))
        backend.compute_gradients(plan, 0, lambda share: None)
        times.append(time.perf_counter() - started - seconds)
    lookahead.close()
    workers.close(ExitStatus())
    return median(times[1:]), max(map(len, plan.messages if plan else []))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=1.0, help="how long the ranks take for a step")
    seconds = parser.parse_args().seconds
    print("| Ranks | Rows | Sent to a rank, MB | Added to a step, ms | Without planning ahead |\n|---|---|---|---|---|")
    for ranks, rows in ((2, 32), (8, 128), (64, 1024)):
        (added, sent), (serial, _) = (_added(ranks, rows, seconds * each, looks_ahead=each) for each in (True, False))
        print(f"| {ranks} | {rows:,} | {sent / 1e6:.1f} | {added * 1e3:.0f} | {serial * 1e3:.0f} |", flush=True)


if __name__ == "__main__":
    main()
