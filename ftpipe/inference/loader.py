"""Loads a model onto its device, checks that it computes correctly there, and swaps checkpoints into it."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, cast

import numpy as np

from ftpipe.backends.compatibility import FRAMEWORKS
from ftpipe.backends.model_job import Job, may_offload_activations
from ftpipe.backends.self_check import SELF_CHECK_VERSION, is_cacheable
from ftpipe.backends.settings import EngineSettings
from ftpipe.data.prompt_format import PromptFormat
from ftpipe.distributed.driver import RemoteBackend
from ftpipe.distributed.rpc import WorkerGroup
from ftpipe.hardware.memory import release_memory
from ftpipe.hardware.selection import Device
from ftpipe.hardware.settings import DeviceSettings
from ftpipe.images import check_device_takes, features_folder
from ftpipe.inference.device_check import check_device
from ftpipe.methods.settings import FROZEN, MethodSettings
from ftpipe.models.files import ModelFiles
from ftpipe.models.image_processor import ProcessorFiles
from ftpipe.objectives.sft import Sft
from ftpipe.pipeline.cache_store import Store, Task
from ftpipe.pipeline.package_versions import package_versions
from ftpipe.pipeline.progress import Reporter
from ftpipe.runs.context import Context
from ftpipe.training.backend import Backend, OomRetry
from ftpipe.training.checkpoints import WEIGHTS
from ftpipe.training.objective import LossForm, Objective
from ftpipe.training.settings import TrainSettings

VERSION = 1
# Stands for the weights' digest while training changes them.
_IN_TRAINING = "in training"


@dataclass(frozen=True)
class Training:
    """The extra options for loading a model that will be trained."""

    settings: TrainSettings
    objective: Objective
    seed: int
    # Leaves the base in memory for a sweep's next trial.
    keeps_base: bool = False
    # Called once, when the model has first been loaded and checked.
    on_load: Callable[["ModelLoader"], None] | None = None


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """Describes a model and the device that it runs on. Without a `method`, all its weights are frozen."""

    # As the user typed it, for messages.
    name: str
    files: ModelFiles
    trust_remote_code: bool
    prompt_format: PromptFormat
    device: Device
    settings: DeviceSettings
    store: Store
    reporter: Reporter
    engine: EngineSettings = field(default_factory=EngineSettings)
    method: MethodSettings = FROZEN
    max_pixels: int | None = None
    training: Training | None = None
    # Ranks hold a teacher beside the model that they train.
    is_teacher: bool = False

    @classmethod
    def of_run(cls, context: Context, prompt_format: PromptFormat, training: Training | None = None) -> "ModelSpec":
        """Build the `ModelSpec` from a command's settings."""
        config = context.config
        return cls(
            name=config.model.name,
            files=context.model,
            trust_remote_code=config.model.trust_remote_code,
            prompt_format=prompt_format,
            device=context.device,
            settings=config.device,
            store=context.store,
            reporter=context.reporter,
            engine=config.engine,
            method=config.method,
            max_pixels=config.data.max_pixels,
            training=training,
        )

    def for_rows(self, longest: int, formats: Sequence[PromptFormat]) -> "ModelSpec":
        """Return a copy that allows sequences of `longest` tokens, and images if the data has any."""
        has_images = any(each.has_images for each in formats)
        check_device_takes(self.device, self.settings, self.engine, has_images=has_images)
        longest = max(longest, self.prompt_format.longest)
        return replace(self, prompt_format=replace(self.prompt_format, longest=longest, has_images=has_images))

    @property
    def processor(self) -> ProcessorFiles | None:
        return ProcessorFiles.of(self.files, self.max_pixels, self.trust_remote_code)

    @property
    def holds_base_in_fp32(self) -> bool:
        return self.settings.master_weights and not self.method.freezes_base

    @property
    def method_key(self) -> dict[str, Any]:
        """Return the fine-tuning method's settings for cache keys, with lists sorted so that their order is ignored."""
        own = {"name": self.method.name, **asdict(self.method.build())}
        return {f"method.{name}": sorted(value) if isinstance(value, list) else value for name, value in own.items()}


class ModelLoader:
    """Keeps one copy of a model in memory, and switches it between base and checkpoint weights."""

    def __init__(self, spec: ModelSpec, workers: WorkerGroup | None) -> None:
        self.spec, self.workers = spec, workers
        # The batch size for generating. It is halved when memory runs out.
        self.answers_at_once = spec.device.type.answers_at_once
        # The reasons against fast generation that have been printed.
        self.printed_reasons: set[str] = set()
        self._on_load = spec.training.on_load if spec.training else None
        self._backend: Backend | None = None
        # The digest of the checkpoint that the backend holds. None means the base's weights.
        self._weights: str | None = None
        # The backend's fast paths, until the self-check has judged them.
        self._unchecked_paths: tuple[str, ...] = ()
        # The fast paths that failed the self-check, each with the reason.
        self._refused_paths: dict[str, str] = {}
        # The row length up to which the device has passed its check.
        self._checked_up_to: int | None = None

    def backend_at(self, checkpoint: Path | None, *, needs_fast_paths: bool = False) -> Backend:
        """Return the backend with a checkpoint's weights loaded, or the base weights if `checkpoint` is None."""
        wanted = self.weights_digest(checkpoint)
        # Generation does not use the training fast paths, so checking them waits until a caller needs them.
        needs_fast_paths = needs_fast_paths or self.spec.training is not None
        # Only loading brings back the base's weights, which the checks need too.
        if self._weights and (wanted is None or (needs_fast_paths and self._unchecked_paths)):
            self.close()
        if self._backend is None:
            self._load(needs_fast_paths)
        elif needs_fast_paths and self._unchecked_paths:
            self._check(self._backend, self._job(), needs_fast_paths=True)
        if checkpoint and wanted != self._weights:
            with self.spec.files.watch.reading():
                self.backend.restore(checkpoint)
            self._weights = wanted
        return self.backend

    @property
    def backend(self) -> Backend:
        """Return the loaded backend, whichever weights it holds."""
        assert self._backend is not None
        return self._backend

    def start_training(self, checkpoint: Path | None) -> None:
        """Load the weights to train from: a checkpoint's, or the base model's if `checkpoint` is None."""
        self.backend_at(None)
        if checkpoint:
            self.backend.restore(checkpoint)
        self._weights = _IN_TRAINING

    def finish_training(self, checkpoint: Path) -> None:
        """Record that the weights in memory equal this checkpoint's, to avoid reloading them."""
        self._weights = self.weights_digest(checkpoint)

    def weights_digest(self, checkpoint: Path | None) -> str | None:
        with self.spec.files.watch.reading():
            return self.spec.store.digests.of(checkpoint / WEIGHTS) if checkpoint else None

    def oom_retry(self) -> OomRetry:
        spec = self.spec
        may_checkpoint = spec.settings.gradient_checkpointing == "auto" and self.backend.can_checkpoint_gradients
        may_offload = may_offload_activations(spec.settings, spec.device)
        return OomRetry(self.backend, spec.reporter, may_checkpoint=may_checkpoint, may_offload=may_offload)

    def info(self) -> dict[str, Any]:
        """Return the loaded model's dtypes, parameter counts and check results, for the startup banner and run.json."""
        backend = self.backend
        rows = self.spec.prompt_format.token_names(backend.token_rows) if backend.token_rows else []
        checks = {"refused_fast_paths": self._refused_paths, "device_checked_up_to": self._checked_up_to}
        return {**backend.info(), "trained_token_rows": rows, **checks}

    def close(self, *, on_ranks: bool = False) -> None:
        """Unload the model. Unless `on_ranks` is set, distributed workers keep it until they load another model."""
        if on_ranks and isinstance(self._backend, RemoteBackend):
            self._backend.close()
        if self._backend is not None:
            self._backend = self._weights = None
            release_memory()

    def _load(self, needs_fast_paths: bool) -> None:
        job, label = self._job(), "loading the teacher" if self.spec.is_teacher else "loading the model"
        with self.spec.reporter.progress(label), self.spec.files.watch.reading():
            backend = self._open(job)
        self._unchecked_paths = backend.execution.fast_paths
        self._check(backend, job, needs_fast_paths=needs_fast_paths)
        self._backend = backend
        if self._on_load:
            self._on_load(self)
            self._on_load = None

    def _open(self, job: Job) -> Backend:
        """Open the backend, computing and caching any data that the method precomputes, such as OSFT's SVD."""
        if not (kind := job.method.build().cached_kind):
            return open_backend(job, self.workers)
        opened: list[Backend] = []

        def open_with(folder: Path) -> dict[str, Any]:
            with self.spec.files.watch.reading():
                opened.append(open_backend(replace(job, method_cache=folder.absolute()), self.workers))
            return {}

        spec = {"method.targets": sorted(job.method.targets or []), "held in fp32": job.settings.master_weights}
        task = Task(kind, VERSION, spec, {"the model": self.spec.files.weights_digest})
        entry = self.spec.store.get_or_build(task, lambda work: open_with(work.folder), resumable=True, says_why=False)
        if not opened:
            open_with(entry.folder)
        return opened[0]

    def _check(self, backend: Backend, job: Job, *, needs_fast_paths: bool) -> None:
        """Turn off speed optimizations that change the model's results, then check the device against the CPU."""
        spec, offered, arithmetic = self.spec, self._unchecked_paths, self._arithmetic(backend)
        paths: tuple[str, ...] = ()
        if offered:
            if backend.execution.fast_paths != offered:
                backend.execution = backend.fit_execution(offered)
            probe = [backend.fast_path_key(), job.objective.loss_form == LossForm.CROSS_ENTROPY]
            question = {**arithmetic, "method": spec.method_key, "check": SELF_CHECK_VERSION, "probe": probe}
            # If training has cached a pass, using its fast paths also finds its cached device check.
            if needs_fast_paths or spec.store.get(question) == {}:
                with spec.reporter.progress("checking the fast paths"):
                    self._refused_paths = spec.store.memoize(question, backend.check_fast_paths, is_cacheable)
                paths = tuple(path for path in offered if path not in self._refused_paths)
                self._unchecked_paths = ()
        if paths != offered:
            backend.execution = backend.fit_execution(paths)
        sample = np.array([token for row in spec.prompt_format.probe for token in row.text_ids], np.int64)
        question = {**arithmetic, "fast paths": backend.execution.fast_paths}
        self._checked_up_to = check_device(spec.files, spec.reporter, job, backend, sample, question)

    def _arithmetic(self, backend: Backend) -> dict[str, Any]:
        """Return what affects numerical results (weights, device, precision, package versions), for cache keys."""
        device, settings = self.spec.device, self.spec.settings
        hardware = backend.info()["hardware"] if device.count else None
        return {
            "model": self.spec.files.weights_digest,
            "device": [device.kind, hardware, device.precision, settings.master_weights],
            "settings": [settings.compile, settings.tf32, settings.static_shapes],
            "versions": package_versions(),
        }

    def _job(self) -> Job:
        spec, prompt_format, training = self.spec, self.spec.prompt_format, self.spec.training
        job = Job(
            model_name=spec.name,
            model_folder=spec.files.with_weights(spec.reporter),
            trust_remote_code=spec.trust_remote_code,
            tokenizer_folder=prompt_format.tokenizer_folder,
            stop_token_ids=prompt_format.stop_token_ids,
            chat_token_ids=prompt_format.chat_token_ids,
            template_is_foreign=prompt_format.template_is_foreign,
            longest=prompt_format.longest,
            sample_tokens=np.array([token for row in prompt_format.probe for token in row.text_ids[-24:]], np.int64),
            method=spec.method,
            device=spec.device,
            settings=spec.settings,
            engine=spec.engine,
            training=training.settings if training else None,
            objective=training.objective if training else Sft(),
            seed=training.seed if training else 0,
            kept_as=spec.files.weights_digest if training and training.keeps_base and not self.workers else None,
            is_teacher=spec.is_teacher,
            has_images=prompt_format.has_images,
            processor=spec.processor,
        )
        base = [VERSION, spec.files.weights_digest, spec.holds_base_in_fp32]
        return replace(job, features=features_folder(job, base, spec.store))


def open_backend(job: Job, workers: WorkerGroup | None = None) -> Backend:
    if workers:
        return cast(Backend, RemoteBackend(job, workers))
    return cast(Backend, resolve_name(FRAMEWORKS[job.device.type.framework].backend)(job))
