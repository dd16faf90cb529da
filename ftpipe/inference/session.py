"""The loaded model of one run. It is loaded only when something turns out not to be cached."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np

from ftpipe.backends.job import Job
from ftpipe.backends.self_check import SELF_CHECK_VERSION, is_lasting
from ftpipe.data.tokens.decoder import Decoder
from ftpipe.distributed.remote_backend import RemoteBackend
from ftpipe.distributed.rpc import WorkerGroup
from ftpipe.hardware.memory import release_memory
from ftpipe.hardware.selection import CARD_NAMES, Device
from ftpipe.pipeline.keys import Task
from ftpipe.pipeline.reporting import count
from ftpipe.pipeline.settings import spec_of
from ftpipe.pipeline.versions import package_versions
from ftpipe.runs.context import Context
from ftpipe.runs.settings import Config
from ftpipe.training.backend import Backend
from ftpipe.training.batching.plan import ExecutionOptions
from ftpipe.training.checkpoints import WEIGHTS, read_state
from ftpipe.training.oom_retry import OomRetry
from ftpipe.training.token_info import TokenInfo

VERSION = 1
_SHAPE_THE_BASE = ("device.kind", "device.precision", "method.double_quant")


def train_spec(config: Config, device: Device) -> dict[str, Any]:
    resolved: dict[str, Any] = {"kind": device.kind, "precision": device.precision}
    return spec_of(replace(config, device=replace(config.device, **resolved)), "train")


class Session:
    def __init__(
        self,
        context: Context,
        device: Device,
        tokens: TokenInfo,
        workers: WorkerGroup | None = None,
        *,
        trains: bool = True,
    ) -> None:
        self.context, self.tokens, self.device = context, tokens, device
        self._workers, self._trains, self._announces = workers, trains, trains
        # The digest of the checkpoint whose weights the model holds; None for the untrained ones.
        self._weights: str | None = None

    def backend_at(self, checkpoint: Path | None) -> Backend:
        """Return the backend with a checkpoint's weights, or the untrained ones. Going back to those reloads it."""
        if (wanted := self._digest(checkpoint)) != self._weights:
            if checkpoint:
                self.backend.restore(checkpoint)
            else:
                self.close()
            self._weights = wanted
        return self.backend

    def train(self, start: Path | None, run: Callable[[OomRetry], Path]) -> None:
        """Train from a checkpoint, or from the base. `run` takes the steps and returns its last checkpoint."""
        if start:
            self.backend.restore(start)
            self._resume_execution(read_state(start).execution)
        else:
            self.backend_at(None)
        self._weights = "changing"
        self._weights = self._digest(run(self.oom_retry))

    def task(self, kind: str, checkpoint: Path | None, spec: dict[str, Any], inputs: dict[str, Any]) -> Task:
        """Return the cache task for something computed from a checkpoint. The base's results serve other runs too."""
        context, training = self.context, train_spec(self.context.config, self.device)
        own = {
            key: value
            for key, value in training.items()
            if key in _SHAPE_THE_BASE or (checkpoint and key.startswith("method."))
        }
        own["quantized"] = context.config.method.name == "qlora"
        weights = [context.model.weights_digest, self._digest(checkpoint)]
        tokens = [self.tokens.stop_token_ids, self.tokens.chat_token_ids]
        return Task(kind, VERSION, {**own, **spec}, {**inputs, "weights": weights, "special tokens": tokens})

    @cached_property
    def backend(self) -> Backend:
        job = self._job()
        with self.context.reporter.progress("loading the model"):
            backend = open_backend(job, self._workers)
            wanted = backend.execution.fast_paths
            if refused := self._refused_fast_paths(backend) if wanted else {}:
                backend.execution = backend.fit_execution(tuple(path for path in wanted if path not in refused))
        if self._announces:
            self._announces = False
            self._announce(backend, refused)
        return backend

    @cached_property
    def oom_retry(self) -> OomRetry:
        automatic = self.context.config.device.gradient_checkpointing == "auto"
        may_checkpoint = automatic and self.backend.can_checkpoint_gradients
        return OomRetry(self.backend, self.context.reporter, may_checkpoint=may_checkpoint)

    @cached_property
    def decoder(self) -> Decoder:
        return Decoder(self.tokens.tokenizer_folder, self.tokens.stop_token_ids, self.tokens.chat_token_ids)

    def info(self, backend: Backend | None = None) -> dict[str, Any]:
        backend = backend or self.backend
        rows = self.decoder.names(backend.token_rows) if backend.token_rows else []
        return {**backend.info(), "trained_token_rows": rows}

    def close(self) -> None:
        """Free the model for the export or the next trial."""
        self._weights = None
        vars(self).pop("oom_retry", None)
        if vars(self).pop("backend", None):
            release_memory()

    def _digest(self, checkpoint: Path | None) -> str | None:
        return self.context.store.digests.of(checkpoint / WEIGHTS) if checkpoint else None

    def _resume_execution(self, earlier: ExecutionOptions) -> None:
        """Keep what was chosen automatically, so that the resumed run rounds as the unbroken one would."""
        settings, execution = self.context.config.device, self.backend.execution
        if execution == replace(
            earlier, max_tokens=execution.max_tokens, gradient_checkpointing=execution.gradient_checkpointing
        ):
            if settings.max_tokens is None:
                execution = replace(execution, max_tokens=earlier.max_tokens)
            if settings.gradient_checkpointing == "auto":
                execution = replace(execution, gradient_checkpointing=earlier.gradient_checkpointing)
        self.backend.execution = execution

    def _job(self) -> Job:
        config, model, tokens = self.context.config, self.context.model, self.tokens
        return Job(
            model_name=config.model.name,
            model_folder=model.with_weights(self.context.reporter),
            trust_remote_code=config.model.trust_remote_code,
            tokenizer_folder=tokens.tokenizer_folder,
            stop_token_ids=tokens.stop_token_ids,
            chat_token_ids=tokens.chat_token_ids,
            template_is_foreign=tokens.template_is_foreign,
            longest=tokens.longest,
            sample_tokens=np.array([token for row in tokens.probe for token in row.ids[-24:]], np.int64),
            method=config.method,
            train=config.train,
            objective=config.objective.build(),
            device=self.device,
            settings=config.device,
            seed=config.seed,
            engine=config.engine,
            trains=self._trains,
        )

    def _refused_fast_paths(self, backend: Backend) -> dict[str, str]:
        """Run the self-check, unless its verdict is cached."""
        config = self.context.config
        question = {
            "fast paths for": self.context.model.weights_digest,
            "method": {key: value for key, value in spec_of(config, "train").items() if key.startswith("method.")},
            "check": SELF_CHECK_VERSION,
            "device": [
                self.device.kind,
                self.device.cards and backend.info()["hardware"],
                self.device.precision,
                config.device.master_weights,
            ],
            "settings": [config.device.compile, config.device.tf32, config.device.static_shapes],
            "versions": package_versions(),
            "probe": [backend.fast_path_key(), config.objective.build().is_cross_entropy],
        }
        return self.context.store.memoize(question, backend.check_fast_paths, is_lasting)

    def _announce(self, backend: Backend, refused: dict[str, str]) -> None:
        config, reporter = self.context.config, self.context.reporter
        facts, execution = self.info(backend), backend.execution
        weights = f"{facts['quantization']} weights" if facts["quantization"] else f"{facts['weights']} weights"
        share = facts["trainable_parameters"] / facts["parameters"]
        paths = ", ".join(execution.fast_paths) + " (checked against the plain model)"
        reporter.info(
            f"  model     {config.model.name}, {weights}\n"
            f"  device    {facts['device']} ({facts['hardware']}), {facts['arithmetic']} arithmetic\n"
            + f"  engine    {config.engine.name}, {count(execution.ranks, 'rank')}\n" * (config.engine.name != "single")
            + f"  trainable {facts['trainable_parameters']:,} of {facts['parameters']:,} parameters ({share:.1%})"
            + (f", with embeddings for {' '.join(facts['trained_token_rows'])}" if facts["trained_token_rows"] else "")
            + f"\n  passes    up to {execution.max_tokens:,} tokens{' in static shapes' * execution.static_shapes}, "
            "gradient checkpointing "
            f"{'on' if execution.gradient_checkpointing else 'off'}\n"
            f"  fast      {paths if execution.fast_paths else 'none: the plain path'}"
        )
        if self.device.cards > 1 and config.engine.name == "single":
            reporter.info(
                f"  This run uses one of {self.device.cards} {CARD_NAMES[self.device.kind]}s. "
                "To use them all, add engine=ddp, or engine=fsdp if the model does not fit on one."
            )
        if facts.get("unpacks_4_bits_wrongly"):
            reporter.warn(
                "On this CPU, bitsandbytes unpacks this model's 4-bit layers with the wrong scales, since their width "
                "is no multiple of 64. The adapter will not suit the model elsewhere. Use method=lora, or a card."
            )
        for reason in dict.fromkeys(refused.values()):
            paths = " and ".join(path for path in refused if refused[path] == reason)
            reporter.warn(f"This model takes the plain path in place of {paths}: {reason}.")


def open_backend(job: Job, workers: WorkerGroup | None = None) -> Backend:
    if workers:
        return cast(Backend, RemoteBackend(job, workers))
    if job.device.kind == "mlx":
        from ftpipe.backends.mlx.backend import MlxBackend

        return MlxBackend(job)
    from ftpipe.backends.torch.backend import TorchBackend

    return TorchBackend(job)
