"""A team of ranks as one backend. The loop, the data and all files stay with the process that holds this."""

import _thread
import signal
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ftpipe.backends.job import Job
from ftpipe.backends.self_check import is_lasting
from ftpipe.distributed.rpc import WorkerGroup
from ftpipe.methods.trainable import Floats
from ftpipe.objectives.dpo import SequenceLogProbs
from ftpipe.training.backend import OnPass, OnToken, OutOfMemory, Remember
from ftpipe.training.batching.plan import ExecutionOptions, StepPlan
from ftpipe.training.signals import StopRequested


@dataclass(frozen=True)
class _Memory:
    """Stands in for the cache, which the ranks cannot reach."""

    verdict: dict[str, Any] | None = None

    def __call__(self, question: Any, ask: Callable[[], dict[str, Any]], still_valid: Any) -> dict[str, Any]:
        return ask() if self.verdict is None else self.verdict


class RemoteBackend:
    def __init__(self, job: Job, workers: WorkerGroup) -> None:
        self._job, self._team = job, workers
        self._has_passed_stop_on = False
        self.execution: ExecutionOptions
        self.execution, self.can_checkpoint_gradients, self.token_rows = self._call("open", job)

    def info(self) -> dict[str, Any]:
        return dict(self._call("info"))

    def check_fast_paths(self, remember: Remember) -> dict[str, str]:
        question = [self._job.engine.name, self._job.longest, self.execution.gradient_checkpointing, self.token_rows]
        verdict = remember(question, lambda: self._call("check_fast_paths", _Memory())[0], is_lasting)
        refused, self.execution = self._call("check_fast_paths", _Memory(verdict))
        return dict(refused)

    def compute_gradients(self, plan: StepPlan, seed: int, on_pass: OnPass, loss_scale: float = 1.0) -> None:
        self._call("compute_gradients", self.execution, plan, seed, loss_scale, on_pass=_scaled(on_pass, plan))

    def apply_gradients(self, lr: float) -> tuple[float, float]:
        reply = self._team.call("apply_gradients", lr)
        if reply.stop_requested and not self._has_passed_stop_on:
            # Here the loop is running, and answers a signal with a checkpoint.
            self._has_passed_stop_on = True
            _thread.interrupt_main(signal.SIGTERM)
        loss, grad_norm = reply.value
        return loss, grad_norm

    def evaluate(self, plan: StepPlan, on_pass: OnPass) -> float:
        return float(self._call("evaluate", self.execution, plan, on_pass=_scaled(on_pass, plan)))

    def pair_scores(self) -> SequenceLogProbs:
        return dict(self._call("pair_scores"))

    def generate(
        self, prompts: Sequence[Sequence[int]], max_new_tokens: int, on_token: OnToken | None = None
    ) -> list[list[int]]:
        assert on_token is None, "chat runs in one process"
        return list(self._call("generate", prompts, max_new_tokens))

    def logits(self, ids: Sequence[int], positions: Sequence[int]) -> Floats:
        logits: Floats = self._call("logits", ids, positions)
        return logits

    def peak_memory(self) -> int:
        return max(self._call("peak_memory"))

    def save(self, folder: Path) -> None:
        self._call("save", folder.absolute())

    def restore(self, folder: Path) -> None:
        self._call("restore", folder.absolute())

    def save_adapter(self, folder: Path) -> None:
        self._call("save_adapter", folder.absolute())

    def _call(self, method: str, *arguments: Any, on_pass: OnPass | None = None) -> Any:
        reply = self._team.call(method, *arguments, on_pass=on_pass)
        if reply.out_of_memory:
            raise OutOfMemory
        return reply.value


def _scaled(on_pass: OnPass, plan: StepPlan) -> OnPass:
    """The first rank's progress stands for all. Ranks cannot leave a step half done, so a stop waits for its end."""
    own = sum(each.all_tokens for each in (plan.rank_plans[0] if plan.rank_plans else plan).micro_batches)

    def report(tokens: int) -> None:
        with suppress(StopRequested):
            on_pass(tokens * plan.computed_tokens // own)

    return report
