"""Opening a finished run or a pretrained model by name, for inference, export, or as the base of a later run."""

import shlex
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from ftpipe.config.compose import compose_for_inference
from ftpipe.config.overrides import key_of, literal
from ftpipe.config.recipe_layers import saved_layer
from ftpipe.data.class_labels import KnownLabels
from ftpipe.data.prompt_format import PromptFormat
from ftpipe.distributed.driver import worker_group
from ftpipe.exporters.format import notes_on, with_implied
from ftpipe.hardware.devices import BITSANDBYTES_DEVICES, FALLBACK
from ftpipe.inference.loaded_model import LoadedModel
from ftpipe.inference.loader import ModelSpec
from ftpipe.methods.settings import FROZEN
from ftpipe.models.files import ModelFiles, watch_model
from ftpipe.models.hub import is_hub_id
from ftpipe.models.quantization import four_bit_format
from ftpipe.models.settings import ModelSettings
from ftpipe.need_handlers import extra_models
from ftpipe.pipeline.atomic_files import files_under, from_cwd, user_path
from ftpipe.pipeline.errors import FtpipeError, InputError
from ftpipe.pipeline.progress import Reporter
from ftpipe.pipeline.unused_settings import enforce_command
from ftpipe.reports.console import Display
from ftpipe.reports.live_metrics import Monitor
from ftpipe.runs.chaining import cannot_merge, chaining_folder, is_merged, merge_config_of, model_of
from ftpipe.runs.context import Context, command_scope
from ftpipe.runs.folder_writer import RunWriter
from ftpipe.runs.record import RunRecord
from ftpipe.runs.run import TOKENIZER, Run
from ftpipe.runs.settings import Config
from ftpipe.stages.bound import bound
from ftpipe.stages.evaluation import training_labels
from ftpipe.stages.export import export, probe_checkpoint
from ftpipe.stages.preflight import check_exports, check_machine, check_model, check_precision, check_template
from ftpipe.stages.prepare import prepare
from ftpipe.training.checkpoints import (
    STATE,
    WEIGHTS,
    TrainingState,
    copy_checkpoint,
    damage_to,
    read_state,
    with_joined_weights,
)

# The settings that every command can change, and those that only a plain model can.
_ALWAYS_READ = ("device", "cache", "log_level", "model.name", "model.trust_remote_code")
_OF_A_PLAIN_MODEL = ("model.revision", "model.chat_template", "method")
# Saved settings that are not inherited: those for the machine that trained, and the scorer, which eval picks itself.
_NOT_INHERITED = (
    "engine.",
    "device.cards",
    "device.compile",
    "device.tf32",
    "device.max_tokens",
    "train.optimizer",
    "until",
    "log_level",
    "eval.",
)


@dataclass(frozen=True, kw_only=True)
class OpenModel:
    """A model resolved for one command: its files, device and prompt format, with no weights loaded yet."""

    name: str
    context: Context
    prompt_format: PromptFormat
    # The keys of the command's overrides.
    typed: Collection[str] = ()
    # Both are None for a plain model.
    run: Run | None = None
    checkpoint: Path | None = None

    @contextmanager
    def loaded(self, longest: int = 0, formats: Sequence[PromptFormat] = ()) -> Iterator[LoadedModel]:
        """Load the model's weights for the duration of the `with` block.

        `longest` (the longest row's length) and `formats` (the rows' prompt formats) are needed only to score rows.
        """
        spec = ModelSpec.of_run(self.context, self.prompt_format).for_rows(longest, formats)
        with worker_group(self.context, None) as workers, closing(LoadedModel(spec, workers)) as model:
            yield model.at(self.checkpoint)

    def recorded_labels(self) -> KnownLabels:
        """Return the labels that the run recorded as a classifier. Any other model has none."""
        record = self.run.record if self.run else RunRecord()
        return KnownLabels(record.get("labels", []), record.get("commonest_label"), are_classes="labels" in record)

    def known_labels(self) -> KnownLabels:
        """Return the run's class labels: as recorded, or else collected from the answers in its training data."""
        if not self.run or "labels" in self.run.record:
            return self.recorded_labels()
        # The command's own data settings are for other rows.
        layer = saved_layer(
            self.run, lambda key: not key.startswith(("eval.", "engine.", "device.")), asks_for_code=False
        )
        saved, now = compose_for_inference([], layer).config, self.context.config
        context = Context(replace(saved, cache=now.cache, data_cache=now.data_cache), Display("error"))
        request = replace(context.data, resumed_run=self.run)
        try:
            if request.fingerprints != self.run.record["data_fingerprint"]:
                return KnownLabels()
            return training_labels(request, bound(request, prepare(request)))
        except InputError:
            return KnownLabels()


class _OpenedFolder(RunWriter):
    """A writer for an opened run's results, which refuses once another run has taken that run's place."""

    def __init__(self, path: Path, context: Context, record: RunRecord, step: int | None = None) -> None:
        super().__init__(path, context.store.digests, context.reporter, record, step)
        self.watch = context.model.watch

    def publish(self, source: Path, name: str) -> None:
        self.watch.check()
        super().publish(source, name)


@dataclass(frozen=True, kw_only=True)
class OpenRun(OpenModel):
    """A training run's model at one checkpoint, with no weights loaded yet."""

    run: RunWriter
    checkpoint: Path

    def export(self, destination: Path | None = None) -> None:
        """Export this checkpoint to `destination`, by default the run's export folder for this step."""
        with self.run.watch.reading():
            self._export(destination or self.run.export_folder)

    def _export(self, destination: Path) -> None:
        context, state = self.context, read_state(self.checkpoint)
        apart = None if destination == self.run.path else self._folder_apart(destination, state)
        folder = apart or self.run
        self._check_same_four_bits()
        check_exports(context, folder.path)
        check_template(context, self.prompt_format)
        with self.loaded(formats=[self.prompt_format]) as model:
            probed = probe_checkpoint(model)
        with folder.working(), closing(Monitor(context, self.run)):
            _, summary = export(context, self.prompt_format, probed, self.run, apart)
            with folder.changing() as record:
                if record.get("status") == "failed" and "train" in record["stages"]:
                    # Its export was all that failed.
                    record.pop("error", None)
                    record["status"] = "done"
        context.reporter.info(f"Step {state.step:,} is exported to {folder.path}: {summary}")
        command = f"ftpipe export {shlex.quote(self.run.name)}"
        for note in notes_on(folder.record["exports"], context.config.export, folder.path, command):
            context.reporter.info(note)

    def _check_same_four_bits(self) -> None:
        """Refuse to merge a QLoRA adapter on a device whose 4-bit format differs from the one used in training.

        The export checks would not detect that mismatch.
        """
        context, trained_on = self.context, self.run.record["device"]
        merges = not all(each.is_adapter for each in with_implied(context.config.export.formats).values())
        if merges and self.run.four_bit_format != context.four_bit_format and not four_bit_format(context.model.config):
            raise InputError(
                f"This QLoRA run was trained on {trained_on}, whose 4-bit format differs from that on "
                f"{context.device.kind}, so it cannot be merged there. "
                f"Add device={FALLBACK if trained_on in BITSANDBYTES_DEVICES else trained_on}."
            )

    def _folder_apart(self, path: Path, state: TrainingState) -> RunWriter:
        """Return a writer for a separate export folder, so that the run's own exports and results stay unchanged."""
        run = self.run.record
        record = RunRecord(
            model=run["model"],
            data_fingerprint=run["data_fingerprint"],
            command=run["command"],
            training={"steps": state.step, "tokens": sum(line["tokens"] for line in state.history)},
            eval_loss={"before": None, "after": None},
        )
        return _OpenedFolder(path, self.context, record)


@contextmanager
def open_model(
    name: str, overrides: Sequence[str], reads: Sequence[str], *, needs_answers: bool = True, is_scoped: bool = True
) -> Iterator[OpenModel]:
    """Open a training run, a model folder or a Hub model for inference. See `open_run` for the arguments."""
    if _means_a_run(name):
        with open_run(name, overrides, reads, needs_answers=needs_answers, is_scoped=is_scoped) as run:
            yield run
        return
    check_overrides(overrides, [*reads, *_OF_A_PLAIN_MODEL], "a model")
    typed = set(map(key_of, overrides))
    config = compose_for_inference([f"model.name={literal(name)}", *overrides], needs_answers=needs_answers).config
    # method=qlora is how a plain model is loaded in 4 bits.
    if not any(key.partition(".")[0] == "method" for key in typed):
        config = replace(config, method=FROZEN)
    with command_scope(config, Path.cwd()):
        context = _checked_context(config, Display(config.log_level))
        prompt_format = context.data.configured(PromptFormat.from_model(context.model, config.model, config.data))
    with command_scope(config, Path.cwd()) if is_scoped else nullcontext():
        yield OpenModel(name=name, context=context, prompt_format=prompt_format, typed=typed)


@contextmanager
def open_run(
    name: str,
    overrides: Sequence[str],
    reads: Sequence[str] = (),
    *,
    needs_answers: bool = True,
    is_scoped: bool = True,
) -> Iterator[OpenRun]:
    """Open a training run's checkpoint, with the run's saved settings and these overrides.

    `reads` lists the command-specific settings that may be overridden. `needs_answers=False` allows data with prompts
    only. Pass `is_scoped=False` if user code runs inside the `with` block, to keep it outside `command_scope`.
    """
    check_overrides(overrides, reads)
    run = Run.open(name)
    if run.path.is_symlink():
        # A sweep's `best` may lead to another trial before the command ends.
        run = Run(from_cwd(run.path.resolve()), run.record, run.step)
    with _held_checkpoint(run) as checkpoint:
        layer = saved_layer(run, lambda key: not key.startswith(_NOT_INHERITED), asks_for_code=False)
        composed = compose_for_inference(overrides, layer, needs_answers=needs_answers)
        config, display = composed.config, Display(composed.config.log_level)
        for note in composed.notes:
            # The run's own settings have had their effect, in training.
            (display.debug if layer.origin in note else display.info)(note)
        with command_scope(config, run.path):
            opened = _open_checkpoint(run, checkpoint, config, display)
        with command_scope(config, run.path) if is_scoped else nullcontext():
            yield replace(opened, typed=set(map(key_of, overrides)))


def check_overrides(overrides: Sequence[str], reads: Sequence[str], subject: str = "a finished run") -> None:
    """Raise for overrides that the command would ignore. `reads` lists the command-specific settings it uses."""
    enforce_command(map(key_of, overrides), (*_ALWAYS_READ, *reads), subject)
    for key in map(key_of, overrides):
        if key in ("engine.nodes", "engine.node_rank", "engine.rendezvous"):
            raise InputError(f"{key} is for training. For several nodes here, start the command with srun or torchrun.")


def _means_a_run(name: str) -> bool:
    path = user_path(name)
    if Run.as_model(name) or (not path.exists() and Run.exists(name)):
        return True
    # A name that is no model either counts as a run, whose error message suggests similar names.
    return not (path / "config.json").is_file() and (path.exists() or not is_hub_id(name))


@contextmanager
def _held_checkpoint(run: Run) -> Iterator[Path]:
    """Yield the run's checkpoint folder, or a temporary copy if training is still running and may move or delete it."""
    if (checkpoint := run.checkpoint()).parent.suffix != ".partial":
        yield checkpoint
        return
    with TemporaryDirectory(prefix=".", dir=run.path.absolute(), ignore_cleanup_errors=True) as scratch:
        try:
            copy_checkpoint(checkpoint, Path(scratch))
        except FileNotFoundError:
            # It has moved on just now.
            with _held_checkpoint(run) as moved:
                yield moved
        else:
            yield Path(scratch)


def _open_checkpoint(run: Run, checkpoint: Path, config: Config, reporter: Reporter) -> OpenRun:
    """Open a run at a checkpoint. From here on, a change to its weights or its tokenizer stops the command."""
    held = checkpoint.resolve()
    run.watch = watch_model([held / WEIGHTS, held / STATE, *files_under(run.path.resolve() / TOKENIZER)])
    with run.watch.reading():
        # What was read before the watch began must belong to these files.
        if Run(run.path).record.get("train_key") != run.record["train_key"]:
            raise FtpipeError(f"{run.path} was replaced while it was being opened. Run the same command again.")
        run.checkpoints()
        context = _checked_context(config, reporter, run)
        if damage := damage_to(checkpoint, context.store.digests):
            raise InputError(
                f"The checkpoint {checkpoint} is damaged ({damage}). Run the run's command again to repair it."
            )
        context = with_parent_merged(context)
        folder = _OpenedFolder(run.path, context, run.record, run.step)
        # Repeating the run's command may rewrite config.yaml.
        folder.values, folder.tokenizer_folder = run.values, run.tokenizer_folder
        return OpenRun(
            name=str(run.path),
            run=folder,
            checkpoint=with_joined_weights(held, context.store),
            prompt_format=replace(context.data.configured(run.prompt_format), watch=run.watch),
            context=context,
        )


def _checked_context(config: Config, reporter: Reporter, run: Run | None = None) -> Context:
    context = Context(config, reporter, opened_run=run)
    check_machine(context)
    if run:
        _check_same_model(context, run)
    check_model(context)
    check_precision(context, config.model.name, context.model, trains=False)
    return context


def _check_same_model(context: Context, run: Run) -> None:
    name = context.config.model.name
    if run.chained_from and not any(user_path(each).exists() for each in (name, name.rsplit("@", 1)[0])):
        raise InputError(f"{run.path} started from the run {name}, which is gone. Add model.name= with its new place.")
    if context.model.weights_digest != run.record["model"]["digest"]:
        code = ", ".join(sorted(path.name for path in context.model.folder.glob("*.py")))
        hint = f" Its Python files count as part of it, so move away any that is new: {code}." if code else ""
        raise InputError(
            f"model.name={name} is no longer the model that {run.path} was trained from. "
            f"Add model.name= with the original's place.{hint}"
        )


def with_parent_merged(context: Context) -> Context:
    """If model.name is an earlier run, merge that run's weights to disk. Return a context that uses them."""
    return _with_merged(context, context.config.model.name, context.model)


def with_extra_models_merged(context: Context) -> Context:
    """If a teacher or other auxiliary model is an earlier run, merge its weights to disk and update the context."""
    for name, files in extra_models(context).items():
        context = _with_merged(context, name, files)
    return context


def _with_merged(context: Context, name: str, files: ModelFiles) -> Context:
    if (run := Run.as_model(name)) is None:
        return context
    digest = context.model.weights_digest
    if not is_merged(run, context.store):
        # With the lock, the trials of a sweep merge once.
        with RunWriter(run.export_folder, context.store.digests, context.reporter).working():
            run = Run.open(name)
            if not is_merged(run, context.store):
                context.reporter.info(f"Merging {name}, which this run builds on.")
                try:
                    config = merge_config_of(run, context.config, context.device_for(files))
                    _open_checkpoint(run, run.checkpoint(), config, context.reporter).export(chaining_folder(run))
                except InputError as error:
                    raise cannot_merge(run, error) from None
    # A new context looks the model's files up again, and finds the merged ones.
    merged = model_of(ModelSettings(name), context.store)
    if merged.folder == files.folder and merged.watch.is_part_of(files.watch):
        return context
    renewed = replace(context)
    if renewed.model.weights_digest != digest:
        raise FtpipeError(f"{context.model.name} changed while {name} was being merged. Run the same command again.")
    return renewed
