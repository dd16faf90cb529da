"""What the driver can ask of the ranks: the backend's operations, each on this rank's share."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ftpipe.backends.job import Job
from ftpipe.backends.torch.engines.process_group import ProcessGroup
from ftpipe.hardware.memory import release_memory
from ftpipe.methods.trainable import Floats
from ftpipe.models.files import fetch_same_model, quick_digest
from ftpipe.objectives.dpo import SequenceLogProbs
from ftpipe.pipeline.errors import InputError
from ftpipe.pipeline.permutation import seed_from
from ftpipe.training.backend import OnPass, Remember
from ftpipe.training.batching.plan import ExecutionOptions, StepPlan


class Commands:
    on_pass: OnPass

    def __init__(self, ranks: ProcessGroup, node: dict[str, Any]) -> None:
        self._ranks, self._node = ranks, node

    def meet(self) -> list[dict[str, Any]]:
        """What each rank's node believes the run to be."""
        return self._ranks.all_gather(self._node["claim"])

    def open(self, job: Job) -> tuple[ExecutionOptions, bool, list[int]]:
        # Only now, so that a rank that is merely dismissed need not import transformers.
        from ftpipe.backends.torch.backend import TorchBackend

        folder = Path(self._node.get("model_folder") or fetch_same_model(job.model_name, job.model_folder))
        if len(set(self._ranks.all_gather(quick_digest(folder)))) > 1:
            raise InputError(f"model.name={job.model_name} holds different weights on different nodes. Copy it anew.")
        # Threads are each node's own, and come through its environment.
        settings = replace(job.settings, threads=None) if self._node else job.settings
        self._backend = TorchBackend(replace(job, model_folder=folder, settings=settings), self._ranks)
        return self._common_execution(), self._backend.can_checkpoint_gradients, self._backend.token_rows

    def close(self) -> None:
        if backend := vars(self).pop("_backend", None):
            backend.engine.close()
            del backend
            release_memory()

    def info(self) -> dict[str, Any]:
        return {**self._backend.info(), "peak_memory_by_rank": self.peak_memory()}

    def check_fast_paths(self, remember: Remember) -> tuple[dict[str, str], ExecutionOptions]:
        verdicts = self._ranks.all_gather(self._backend.check_fast_paths(remember))
        return {path: why for verdict in verdicts for path, why in verdict.items()}, self._common_execution()

    def compute_gradients(self, execution: ExecutionOptions, plan: StepPlan, seed: int, loss_scale: float) -> None:
        self._backend.execution = execution
        own_seed = seed_from(seed, self._ranks.rank) if self._ranks.rank else seed
        self._backend.compute_gradients(self._share(plan), own_seed, self.on_pass, loss_scale)

    def apply_gradients(self, lr: float) -> tuple[float, float]:
        return self._backend.apply_gradients(lr)

    def evaluate(self, execution: ExecutionOptions, plan: StepPlan) -> float:
        self._backend.execution = execution
        return self._backend.evaluate(self._share(plan), self.on_pass)

    def pair_scores(self) -> SequenceLogProbs:
        return {
            number: sides
            for own in self._ranks.all_gather(self._backend.pair_scores())
            for number, sides in own.items()
        }

    def generate(self, prompts: Sequence[Sequence[int]], max_new_tokens: int) -> list[list[int]]:
        return self._backend.generate(prompts, max_new_tokens)

    def logits(self, ids: Sequence[int], positions: Sequence[int]) -> Floats:
        return self._backend.logits(ids, positions)

    def peak_memory(self) -> list[int]:
        return self._ranks.all_gather(self._backend.peak_memory())

    def save(self, folder: Path) -> None:
        self._backend.save(folder)

    def restore(self, folder: Path) -> None:
        self._backend.restore(folder)

    def save_adapter(self, folder: Path) -> None:
        self._backend.save_adapter(folder)

    def _share(self, plan: StepPlan) -> StepPlan:
        return plan.rank_plans[self._ranks.rank] if plan.rank_plans else plan

    def _common_execution(self) -> ExecutionOptions:
        """The most cautious of the ranks' choices."""
        own = self._ranks.all_gather(self._backend.execution)
        checkpointing = any(each.gradient_checkpointing for each in own)
        tightest = min(own, key=lambda each: each.max_tokens)
        return replace(tightest, gradient_checkpointing=checkpointing, ranks=self._ranks.size)
