"""The driver's side of a distributed run: it checks the setup, starts the workers, and calls them as one backend.

The driver is the process that runs the training loop, reads the data and writes the run folder.
"""

import _thread
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from ftpipe.backends.compatibility import check_torch
from ftpipe.backends.model_job import Job
from ftpipe.distributed.external_launch import ExternalWorkers, external_ranks
from ftpipe.distributed.launcher import LaunchedWorkers
from ftpipe.distributed.rpc import TEACHER, Call, Callback, ExitStatus, Scattered, WorkerGroup
from ftpipe.hardware.devices import ACCELERATORS
from ftpipe.hardware.selection import Device
from ftpipe.hardware.settings import OWN_LAUNCHER
from ftpipe.pipeline.cache_store import Task
from ftpipe.pipeline.errors import InputError
from ftpipe.pipeline.package_versions import require_package
from ftpipe.pipeline.progress import count
from ftpipe.pipeline.setting_declarations import CONTENT, settings_of, values_in_effect
from ftpipe.pipeline.unused_settings import enforce_facts
from ftpipe.runs.context import Context
from ftpipe.runs.settings import Config
from ftpipe.training.backend import OutOfMemory
from ftpipe.training.signals import StopRequested
from ftpipe.training.step_plan import StepPlan

_PROCESSES_ON_A_CPU = 2
_PER_NODE_SETTINGS = (
    *("engine.node_rank", "engine.rendezvous", "engine.processes_per_node", "device.cards", "device.threads"),
    *("data.workers", "output", "cache", "data_cache", "log_level"),
)


def ranks_per_node(config: Config, device: Device) -> int:
    if not config.engine.is_distributed:
        return 1
    return config.engine.processes_per_node or device.count or _PROCESSES_ON_A_CPU


def check_engine(config: Config, device: Device) -> None:
    engine, outer = config.engine, external_ranks()
    if outer > 1 and not engine.is_distributed:
        raise InputError(
            f"torchrun or srun started {outer} processes, but engine=single uses one. Add engine=ddp, or start one."
        )
    if not engine.is_distributed:
        return
    if sys.platform == "win32":
        raise InputError(f"engine={engine.name} does not run on Windows. Use WSL, or engine=single.")
    check_torch(device, engine, config.method)
    if engine.uses_deepspeed:
        require_package("deepspeed", f"engine={engine.name}", "deepspeed ninja")
    if outer > 1:
        enforce_facts(config, {OWN_LAUNCHER: False})
        if engine.processes_per_node and engine.processes_per_node * engine.nodes != outer:
            raise InputError(
                f"engine.processes_per_node={engine.processes_per_node} on {count(engine.nodes, 'node')} is not the "
                f"{outer} processes that torchrun or srun started. Remove it."
            )
    elif engine.nodes > 1 and (engine.rendezvous is None or engine.node_rank is None):
        raise InputError(
            f"engine.nodes={engine.nodes} needs the same command on each node, with engine.rendezvous=HOST:PORT naming "
            f"the first, and engine.node_rank from 0 to {engine.nodes - 1}. Or start it with srun or torchrun."
        )
    elif 0 < device.count < (engine.processes_per_node or 0):
        raise InputError(
            f"engine.processes_per_node={engine.processes_per_node} needs {device.type.label} for each, but there are "
            f"only {count(device.count, ACCELERATORS[device.kind].noun)}. Lower it."
        )


@contextmanager
def worker_group(context: Context, training: Task | None) -> Iterator[WorkerGroup | None]:
    """Yield the run's distributed worker processes, or None if the run is not distributed or does not train."""
    config = context.config
    if not config.engine.is_distributed or not config.trains:
        yield None
        return
    workers: WorkerGroup = ExternalWorkers() if external_ranks() > 1 else _launched(context, training, {})
    try:
        if config.engine.nodes > 1 and external_ranks() == 1:
            with context.reporter.progress(f"waiting for {count(config.engine.nodes - 1, 'more node')}"):
                _refuse_differences(workers.call(Call("meet")).value)
        yield workers
    except BaseException as error:
        workers.close(ExitStatus.of(error))
        raise
    workers.close(ExitStatus())


def serve_as_node(context: Context, training: Task) -> dict[str, Any]:
    """Run a secondary node's workers until node 0, which holds the data and writes the results, tells them to exit."""
    engine = context.config.engine
    workers = _launched(context, training, {"model_folder": str(context.model.with_weights(context.reporter))})
    context.reporter.info(f"Node {engine.node_rank} joins {engine.rendezvous}, which shows the progress.")
    try:
        outcome = workers.follow()
    finally:
        workers.close(ExitStatus())
    if outcome.status:
        raise outcome.as_error()
    return {"status": "done", "train_key": training.key, "node_rank": engine.node_rank, "path": None}


def _launched(context: Context, training: Task | None, node: dict[str, Any]) -> LaunchedWorkers:
    """Create this node's launcher, passing it the settings and data hashes that must match on every node."""
    config, declared = context.config, settings_of(Config)
    shared = {
        key: value
        for key, value in values_in_effect(config).items()
        if key not in _PER_NODE_SETTINGS and CONTENT not in declared[key].rules.shapes
    }
    if training:
        fingerprints = context.data.fingerprints
        shared |= {**training.spec, "the data": fingerprints, **training.inputs}
    claim = {"node": config.engine.node_rank, "run": shared}
    processes = ranks_per_node(config, context.device)
    return LaunchedWorkers(config.engine, processes, {**node, "claim": claim}, verbose=config.log_level == "debug")


def _refuse_differences(claims: list[dict[str, Any]]) -> None:
    first = claims[0]["run"]
    for claim in claims:
        if differing := [key for key in {**first, **claim["run"]} if first.get(key) != claim["run"].get(key)]:
            raise InputError(
                f"Node {claim['node']} and node 0 differ in {', '.join(differing[:4])}. "
                "Give every node the same command, and the same data and model."
            )


class RemoteBackend:
    """A `Backend` proxy that calls each method on every worker's backend, and returns rank 0's result."""

    def __init__(self, job: Job, workers: WorkerGroup) -> None:
        self._workers, self._has_passed_stop_on = workers, False
        self._prefix = TEACHER if job.is_teacher else ""
        self._expected: Callable[[], StepPlan | None] | None = None
        self._sent_ahead: StepPlan | None = None
        self.execution, self.can_checkpoint_gradients, self.token_rows = self._call("open", job)

    def __getattr__(self, method: str) -> Any:
        return partial(self._call, method)

    def expect(self, next_plan: Callable[[], StepPlan | None]) -> None:
        self._expected = next_plan

    def _call(self, method: str, *arguments: Any) -> Any:
        def relay(value: Any) -> None:
            # Workers cannot leave a step half done, so a stop waits for its end.
            with suppress(StopRequested):
                next(filter(callable, arguments))(value)

        def prefetch() -> list[bytes] | None:
            self._sent_ahead = expected() if expected else None
            return self._sent_ahead.messages if self._sent_ahead else None

        expected, self._expected = self._expected, None
        call = Call(self._prefix + method, tuple(map(self._serializable, arguments)), has_prefetch=bool(expected))
        reply = self._workers.call(call, relay, prefetch if expected else None)
        if reply.out_of_memory:
            raise OutOfMemory
        if reply.stop_requested and method == "apply_gradients" and not self._has_passed_stop_on:
            # Here the loop is running, and answers a signal with a checkpoint.
            self._has_passed_stop_on = True
            _thread.interrupt_main(signal.SIGTERM)
        return reply.value

    def _serializable(self, argument: Any) -> Any:
        if isinstance(argument, Path):
            return argument.absolute()
        if isinstance(argument, StepPlan) and argument.rank_plans:
            return Scattered(None if argument is self._sent_ahead else argument.messages)
        return Callback() if callable(argument) else argument
