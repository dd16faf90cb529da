"""The loaded model of one run. It is loaded only when something turns out not to be cached."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, cast

import numpy as np

from ftpipe.backends.job import Job, may_offload_activations
from ftpipe.backends.self_check import SELF_CHECK_VERSION, is_cacheable
from ftpipe.backends.support import FRAMEWORKS
from ftpipe.data.prompt_format import PromptFormat
from ftpipe.distributed.driver import RemoteBackend
from ftpipe.distributed.rpc import WorkerGroup
from ftpipe.hardware.memory import release_memory
from ftpipe.inference.banner import announce
from ftpipe.inference.device_check import check_device
from ftpipe.pipeline.settings import spec_of
from ftpipe.pipeline.store import Task
from ftpipe.pipeline.versions import package_versions, version_of
from ftpipe.runs.context import Context
from ftpipe.runs.legacy_experts import with_experts_keyed
from ftpipe.training.backend import Backend, OomRetry
from ftpipe.training.checkpoints import WEIGHTS, read_state
from ftpipe.training.objective import LossForm
from ftpipe.training.step_plan import ExecutionOptions

VERSION = 1
# In place of a checkpoint: the model as it was before training.
UNTRAINED = None


def train_spec(context: Context, stage: str = "train") -> dict[str, Any]:
    """Return the settings in train's key or, for "base", those that shape the untrained model's results."""
    config = context.config
    resolved: dict[str, Any] = {"kind": context.device.kind, "precision": context.device.precision}
    spec = spec_of(replace(config, device=replace(config.device, **resolved)), stage)
    spec = with_experts_keyed(spec, context, stage)
    # What these are stands in `objective_inputs`, wherever their files lie.
    spec.pop("objective.rewards", None)
    # The order of layers' names means nothing, but released keys hold it.
    layers = {key: names for key, names in spec.items() if key.startswith("method.") and isinstance(names, list)}
    return spec | {key: context.store.first_spelling(sorted({*names}), names) for key, names in layers.items()}


def objective_inputs(context: Context) -> dict[str, Any]:
    """Return the content, beside its settings, that the objective learns from."""
    rewards = {"the rewards": context.rewards.identity} if context.config.objective.rewards and context.rewards else {}
    return rewards | ({"the teacher": context.teacher.model.weights_digest} if context.teacher else {})


class Session:
    def __init__(
        self,
        context: Context,
        tokens: PromptFormat,
        workers: WorkerGroup | None = None,
        *,
        trains: bool = True,
        only_generates: bool = False,
        keeps_base: bool = False,
        is_teacher: bool = False,
    ) -> None:
        self._is_teacher = is_teacher
        self.context, self.tokens, self._only_generates = context, tokens, only_generates
        self._keeps_base = keeps_base and workers is None
        # It falls when memory runs out.
        self.answers_at_once = context.device.type.answers_at_once
        # The reasons against fast generation that the user has been told.
        self.told = {""}
        self._workers, self._trains, self._announces = workers, trains, trains
        # The digest of the checkpoint whose weights the model holds; None for the untrained ones.
        self._weights: str | None = None
        # The row length up to which the device has passed its check.
        self._checked_up_to: int | None = None
        # The fast paths that failed the self-check, each with the reason.
        self._refused: dict[str, str] = {}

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

    def when(self, checkpoint: Path | None) -> str:
        """Return the words that say whose figure it is."""
        if self._trains:
            return "after training" if checkpoint else "before training"
        return "of the tuned model" if checkpoint else "of the base model"

    def task(self, kind: str, checkpoint: Path | None, spec: dict[str, Any], inputs: dict[str, Any]) -> Task:
        """Return the cache task for something computed from a checkpoint. The base's results serve other runs too."""
        context, method = self.context, self.context.config.method.build()
        own = {key: value for key, value in train_spec(context).items() if checkpoint and key.startswith("method.")}
        own |= {**train_spec(context, "base"), "quantized": method.quantizes_base}
        if context.device.precision != "fp32":
            own["held in fp32"] = context.config.device.master_weights and not method.has_adapter
            if version := context.device.type.arithmetic_version:
                own["the device's arithmetic"] = version
        if context.config.data.max_pixels:
            own["data.max_pixels"] = context.config.data.max_pixels
        weights = [context.model.weights_digest, self._digest(checkpoint)]
        tokens = [self.tokens.stop_token_ids, self.tokens.chat_token_ids]
        return Task(kind, VERSION, {**own, **spec}, {**inputs, "weights": weights, "special tokens": tokens})

    @cached_property
    def backend(self) -> Backend:
        job = self._job()
        loading = self.context.reporter.progress("loading the teacher" if self._is_teacher else "loading the model")
        with loading, self.context.model.watch.reading():
            backend = self._open(job)
        wanted = backend.execution.fast_paths
        # Training's fast paths would only delay the first answer with their check. Generating has its own.
        unchecked = dict.fromkeys(wanted, "") if self._only_generates else {}
        if refused := unchecked or (self._refused_fast_paths(backend) if wanted else {}):
            backend.execution = backend.fit_execution(tuple(path for path in wanted if path not in refused))
        self._refused = refused
        sample = np.array([token for row in self.tokens.probe for token in row.text_ids], np.int64)
        question = {**self._arithmetic(backend), "fast paths": backend.execution.fast_paths}
        self._checked_up_to = check_device(self.context, job, backend, sample, question)
        if self._announces:
            self._announces = False
            announce(self.context, self.info(backend), backend.execution)
        return backend

    @cached_property
    def oom_retry(self) -> OomRetry:
        settings = self.context.config.device
        may_checkpoint = settings.gradient_checkpointing == "auto" and self.backend.can_checkpoint_gradients
        may_offload = may_offload_activations(settings, self.context.device)
        return OomRetry(self.backend, self.context.reporter, may_checkpoint=may_checkpoint, may_offload=may_offload)

    @cached_property
    def teacher(self) -> "Session":
        """Return the session of the objective's teacher, on the same devices. It too loads only when it must."""
        assert self.context.teacher
        tokens = replace(self.tokens, template_is_foreign=False)
        return Session(self.context.teacher, tokens, self._workers, trains=False, is_teacher=True)

    def info(self, backend: Backend | None = None) -> dict[str, Any]:
        backend = backend or self.backend
        rows = self.tokens.token_names(backend.token_rows) if backend.token_rows else []
        checks = {"refused_fast_paths": self._refused, "device_checked_up_to": self._checked_up_to}
        return {**backend.info(), "trained_token_rows": rows, **checks}

    def close(self) -> None:
        """Free the model for the export or the next trial."""
        self._weights = None
        vars(self).pop("oom_retry", None)
        if "teacher" in vars(self):
            self.teacher.close()
        if vars(self).pop("backend", None):
            release_memory()

    def unload(self) -> None:
        """Free the model on the ranks too, which otherwise keep it until they load the next."""
        if isinstance(backend := vars(self).get("backend"), RemoteBackend):
            backend.close()
        del backend
        self.close()

    def _open(self, job: Job) -> Backend:
        """Open the backend. What its method derives from the base is a cache entry, which the first opening builds."""
        if not (kind := job.method.build().cached_kind):
            return open_backend(job, self._workers)
        opened: list[Backend] = []

        def open_with(folder: Path) -> dict[str, Any]:
            opened.append(open_backend(replace(job, method_cache=folder.absolute()), self._workers))
            return {}

        spec = {"method.targets": sorted(job.method.targets or []), "held in fp32": job.settings.master_weights}
        task = Task(kind, VERSION, spec, {"the model": self.context.model.weights_digest})
        entry = self.context.store.get_or_build(
            task, lambda work: open_with(work.folder), resumable=True, says_why=False
        )
        if not opened:
            open_with(entry.folder)
        return opened[0]

    def _digest(self, checkpoint: Path | None) -> str | None:
        return self.context.store.digests.of(checkpoint / WEIGHTS) if checkpoint else None

    def _resume_execution(self, earlier: ExecutionOptions) -> None:
        """Keep what was chosen automatically, so that the resumed run rounds as the unbroken one would."""
        settings, execution = self.context.config.device, self.backend.execution
        if execution == replace(earlier, max_tokens=execution.max_tokens).recomputing(*execution.recomputation):
            if settings.max_tokens is None:
                execution = replace(execution, max_tokens=earlier.max_tokens)
            if settings.gradient_checkpointing == "auto" and settings.offload_activations is not True:
                share, offloads = earlier.recomputation
                may_offload = may_offload_activations(settings, self.context.device)
                execution = execution.recomputing(share, offloads and may_offload)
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
            sample_tokens=np.array([token for row in tokens.probe for token in row.text_ids[-24:]], np.int64),
            method=config.method,
            training=config.train if self._trains else None,
            objective=config.objective.build(),
            device=self.context.device,
            settings=config.device,
            seed=config.seed,
            engine=config.engine,
            kept_as=model.weights_digest if self._keeps_base else None,
            is_teacher=self._is_teacher,
            has_images=tokens.has_images,
            processor=self.context.processor,
            features=self._features(),
        )

    def _features(self) -> Path | None:
        """Return the folder for what the frozen vision tower makes of each image. Any run on this base shares it."""
        context, config = self.context, self.context.config
        # An image in a prompt alone is seldom seen again.
        if not context.processor or not self.tokens.has_images:
            return None
        arithmetic = context.device.kind, context.device.precision, config.device.tf32, version_of("transformers")
        held = config.device.master_weights and not config.method.has_adapter, config.method.vision
        model = context.model.weights_digest, context.processor.settings
        return context.store.open_folder("features", [VERSION, *model, *arithmetic, *held])

    def _refused_fast_paths(self, backend: Backend) -> dict[str, str]:
        """Run the self-check, unless its verdict is cached."""
        config = self.context.config
        method = {key: value for key, value in spec_of(config, "train").items() if key.startswith("method.")}
        probe = [backend.fast_path_key(), config.objective.build().loss_form == LossForm.CROSS_ENTROPY]
        question = {**self._arithmetic(backend), "method": method, "check": SELF_CHECK_VERSION, "probe": probe}
        with self.context.reporter.progress("checking the fast paths"):
            return self.context.store.memoize(question, backend.check_fast_paths, is_cacheable)

    def _arithmetic(self, backend: Backend) -> dict[str, Any]:
        """Return what the verdicts of the self-check and the device check both depend on."""
        config, device = self.context.config, self.context.device
        return {
            "model": self.context.model.weights_digest,
            "device": [
                device.kind,
                device.count and backend.info()["hardware"],
                device.precision,
                config.device.master_weights,
            ],
            "settings": [config.device.compile, config.device.tf32, config.device.static_shapes],
            "versions": package_versions(),
        }


def open_backend(job: Job, workers: WorkerGroup | None = None) -> Backend:
    if workers:
        return cast(Backend, RemoteBackend(job, workers))
    return cast(Backend, resolve_name(FRAMEWORKS[job.device.type.framework].backend)(job))
