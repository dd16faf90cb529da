"""The torch backend: a loaded model, its optimizer, and the operations that the loop asks for."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from ftpipe.backends.job import Job
from ftpipe.backends.self_check import is_lasting, window_to_cover
from ftpipe.backends.token_budget import Shape, fitting_execution
from ftpipe.backends.torch import self_check
from ftpipe.backends.torch.devices.base import is_out_of_memory, open_device
from ftpipe.backends.torch.engines.process_group import ProcessGroup
from ftpipe.backends.torch.engines.table import open_engine
from ftpipe.backends.torch.generation import greedy
from ftpipe.backends.torch.loading import load_base, observed_info
from ftpipe.backends.torch.methods.adapter import add_adapter, rows_to_train
from ftpipe.backends.torch.micro_batches import LossModel
from ftpipe.backends.torch.tensors import full_shape
from ftpipe.hardware.memory import release_memory
from ftpipe.methods.trainable import Floats
from ftpipe.models.loading import explain_model_failures
from ftpipe.objectives.dpo import SequenceLogProbs
from ftpipe.pipeline.errors import FtpipeError, InputError
from ftpipe.training.backend import OnPass, OnToken, OutOfMemory, Remember
from ftpipe.training.batching.plan import (
    CHUNKED_LOSS,
    COMPILED_BLOCKS,
    FAST_PATHS,
    FUSED_ATTENTION,
    PACKING,
    PREFIX_SHARING,
    ExecutionOptions,
    StepPlan,
)

Result = TypeVar("Result")


class TorchBackend:
    def __init__(self, job: Job, ranks: ProcessGroup | None = None) -> None:
        self._job, self._ranks, local_rank = job, ranks, ranks.local_rank if ranks else 0
        self._hardware = open_device(job.device.kind, job.settings, local_rank, saves_memory=job.engine.needs_lockstep)
        self._device = self._hardware.device
        self.model, added = load_base(job, self._hardware)
        self.can_checkpoint_gradients: bool = self.model.supports_gradient_checkpointing
        if job.settings.gradient_checkpointing is True and not self.can_checkpoint_gradients:
            raise InputError("This model has no gradient checkpointing. Use device.gradient_checkpointing=false.")
        self.token_rows: list[int] = []
        self._adapter = None
        if job.method.has_adapter:
            self.token_rows = rows_to_train(self.model, job, added)
            self._adapter = add_adapter(self.model, job, self.token_rows)
        self._loss_model = LossModel(self.model, job, self._hardware)
        with explain_model_failures(job.model_name):
            self.engine = open_engine(self._loss_model, job, self._hardware, ranks)
        self.parameters = self.engine.parameters
        self._loss, self._loss_scale = torch.zeros(()), 1.0
        self.execution = self._fitting(self._fast_paths_to_try())

    def info(self) -> dict[str, Any]:
        return {
            **observed_info(self.model, self._device, self._loss_model.autocast()),
            "hardware": self._hardware.name(),
            "flash_attention": self._loss_model.uses_flash and PACKING in self.execution.fast_paths,
        }

    def peak_memory(self) -> int:
        return self._hardware.peak_bytes()

    def check_fast_paths(self, remember: Remember) -> dict[str, str]:
        job, wanted = self._job, self.execution.fast_paths
        window = window_to_cover(self.model.config.get_text_config(), job.longest)

        refused = {}
        if PACKING in wanted and (obstacle := self_check.obstacle_to_packing(self.model, job.longest)):
            refused = dict.fromkeys((PACKING, PREFIX_SHARING), obstacle)
        tried = replace(self.execution, fast_paths=tuple(path for path in wanted if path not in refused))

        def check() -> dict[str, str]:
            return self_check.check_fast_paths(self._loss_model, self.engine, tried, job, window)

        question = [window, tried.fast_paths, tried.gradient_checkpointing, self.token_rows]
        try:
            refused |= remember(question, lambda: self._guarded(check), is_lasting)
        except OutOfMemory:
            refused |= dict.fromkeys(tried.fast_paths, "there was too little memory to check it")
        if refused:
            self.execution = self._fitting(tuple(path for path in wanted if path not in refused))
        return refused

    def compute_gradients(self, plan: StepPlan, seed: int, on_pass: OnPass, loss_scale: float = 1.0) -> None:
        self.engine.zero_grad()
        self._loss_model.configure(self.execution, training=True)
        if self._job.method.dropout:
            self._hardware.seed(seed)
        self._loss = self._guarded(lambda: self.engine.run(plan, on_pass, loss_scale))
        self._loss_scale = loss_scale

    def apply_gradients(self, lr: float) -> tuple[float, float]:
        loss, grad_norm = self.engine.unscale_gradients(self._loss, self._loss_scale)
        if math.isfinite(loss) and math.isfinite(grad_norm):
            limit = self._job.train.max_grad_norm
            self.engine.step(lr, limit / (grad_norm + 1e-6) if 0 < limit < grad_norm else 1.0)
        self.engine.zero_grad()
        return loss, grad_norm

    @torch.no_grad()
    def evaluate(self, plan: StepPlan, on_pass: OnPass) -> float:
        self._loss_model.configure(self.execution, training=False)
        return self._guarded(lambda: self.engine.run(plan, on_pass)).item() * plan.terms

    def pair_scores(self) -> SequenceLogProbs:
        micro_batches = self._loss_model.scored
        return {
            number: sides
            for numbers, scores in micro_batches
            for number, sides in zip(numbers, scores.tolist(), strict=True)
        }

    def generate(
        self, prompts: Sequence[Sequence[int]], max_new_tokens: int, on_token: OnToken | None = None
    ) -> list[list[int]]:
        outputs = self._plainly(lambda: greedy(self.model, self._job, self._device, prompts, max_new_tokens, on_token))
        return [self._through_stop(tokens) for tokens in outputs.tolist()]

    def logits(self, ids: Sequence[int], positions: Sequence[int]) -> Floats:
        inputs = torch.tensor([ids], device=self._device)
        logits = self._plainly(lambda: self.model(input_ids=inputs, use_cache=False).logits[0, list(positions)])
        return logits.float().cpu().numpy()

    def save(self, folder: Path) -> None:
        self.engine.save(folder)

    def restore(self, folder: Path) -> None:
        self.engine.restore(folder)

    def save_adapter(self, folder: Path) -> None:
        assert self._adapter is not None
        owners = {id(each): name for name, each in self.parameters.items()}
        # Every rank takes part in gathering. Tied modules share a parameter, which peft stores under each name.
        weights = {
            name: self.engine.weight(owners[id(each)]).cpu().clone()
            for name, each in self._adapter.named_parameters(remove_duplicate=False)
            if id(each) in owners
        }
        if not (self._ranks and self._ranks.rank):
            state = weights if self._job.engine.shards_weights else None
            self._adapter.save_pretrained(folder, save_embedding_layers=False, state_dict=state)
            (folder / "README.md").unlink(missing_ok=True)

    def _plainly(self, compute: Callable[[], Tensor]) -> Tensor:
        self._loss_model.configure(replace(self.execution, fast_paths=()), training=False)
        with torch.no_grad(), self._loss_model.autocast():
            return self._guarded(lambda: self.engine.with_weights(compute))

    def _through_stop(self, tokens: list[int]) -> list[int]:
        return tokens[: next((at for at, token in enumerate(tokens, 1) if token in self._job.stop_token_ids), None)]

    def _fast_paths_to_try(self) -> tuple[str, ...]:
        settings = self._job.settings
        if not settings.fast_paths:
            return ()
        if not self._job.has_static_shapes:
            return FAST_PATHS
        wanted = {
            CHUNKED_LOSS: True,
            FUSED_ATTENTION: self._hardware.fused_attention,
            COMPILED_BLOCKS: settings.compile,
        }
        return tuple(path for path, is_wanted in wanted.items() if is_wanted)

    def _fitting(self, fast_paths: tuple[str, ...]) -> ExecutionOptions:
        gradients = sum(full_shape(each).numel() * each.element_size() for each in self.parameters.values())
        free = self._hardware.free_bytes()
        if self._ranks:
            gradients //= self._ranks.size if self._job.engine.needs_lockstep else 1
            free //= self._ranks.local_size if self._job.device.kind == "cpu" else 1
        shape, room = Shape.of(self.model.config.to_dict()), free - gradients
        return fitting_execution(self._job, shape, room, fast_paths, self.can_checkpoint_gradients)

    def _guarded(self, compute: Callable[[], Result]) -> Result:
        try:
            return compute()
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        if self.execution.lockstep:
            raise FtpipeError(
                f"Out of memory. Under engine={self._job.engine.name} a step cannot be retried: run again with "
                f"device.max_tokens={self.execution.max_tokens // 2} or device.gradient_checkpointing=true, "
                "which continues from the last checkpoint."
            )
        # Outside the handler, so that the traceback no longer holds the failed pass's tensors.
        self.engine.zero_grad()
        release_memory()
        raise OutOfMemory
