"""A finished run's model, for the commands that use it, and for a run that starts from it."""

import shlex
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from ftpipe.commands.usable import Usable
from ftpipe.config.compose import compose
from ftpipe.config.hydra_app import HydraApp
from ftpipe.config.saved import saved_layer
from ftpipe.exporters.format import notes_on, with_implied
from ftpipe.hardware.devices import BITSANDBYTES_DEVICES, FALLBACK
from ftpipe.inference.probe_logits import base_logits, probe_checkpoint
from ftpipe.models.files import ModelFiles
from ftpipe.models.library_setup import fewer_collections, quiet_libraries
from ftpipe.models.quantization import four_bit_format
from ftpipe.models.settings import ModelSettings
from ftpipe.pipeline.applicability import enforce_command
from ftpipe.pipeline.errors import InputError, explain_write_failures
from ftpipe.pipeline.files import user_path
from ftpipe.pipeline.reporting import Reporter
from ftpipe.reports.console import Display
from ftpipe.reports.monitor import Monitor
from ftpipe.runs.chaining import cannot_merge, chaining_folder, is_merged, model_of
from ftpipe.runs.context import Context
from ftpipe.runs.merge_config import merge_config_of
from ftpipe.runs.run import Run, RunRecord
from ftpipe.runs.settings import Config
from ftpipe.runs.writer import RunWriter
from ftpipe.stages.export import export
from ftpipe.stages.preflight import check_exports, check_machine, check_model, check_precision, check_template
from ftpipe.training.checkpoints import TrainingState, copy_checkpoint, damage_to, read_state, with_joined_weights


@dataclass(frozen=True)
class Reopened(Usable):
    checkpoint: Path
    saved: Run
    folder: RunWriter

    def export(self, destination: Path | None = None) -> None:
        """Export to `destination`, or else to where this step's exports belong."""
        context, state = self.context, read_state(self.checkpoint)
        destination = destination or self.saved.export_folder
        apart = None if destination == self.folder.path else self._folder_apart(destination, state)
        folder = apart or self.folder
        self._check_same_four_bits()
        check_exports(context, folder.path)
        check_template(context, self.tokens)
        with self.loaded(has_images=self.tokens.has_images) as model:
            probed = probe_checkpoint(model, base_logits(model))
        with folder.working(), closing(Monitor(context, self.folder)):
            exported = export(context, self.tokens, probed, self.folder, apart)
            with folder.changing() as record:
                if record.get("status") == "failed" and "train" in record["stages"]:
                    # Its export was all that failed.
                    record.pop("error", None)
                    record["status"] = "done"
        context.reporter.info(f"Step {state.step:,} is exported to {folder.path}: {exported.summary}")
        command = f"ftpipe export {shlex.quote(self.saved.name)}"
        for note in notes_on(folder.record["exports"], context.config.export, folder.path, command):
            context.reporter.info(note)

    def _check_same_four_bits(self) -> None:
        """Refuse to merge QLoRA into weights that it never saw, which the export's check would not notice."""
        context, trained_on = self.context, self.saved.record["device"]
        merges = not all(each.is_adapter for each in with_implied(context.config.export.formats).values())
        if (
            merges
            and self.saved.four_bit_format != context.four_bit_format
            and not four_bit_format(context.model.config)
        ):
            raise InputError(
                f"This QLoRA run was trained on {trained_on}, whose 4-bit format differs from that on "
                f"{context.device.kind}, so it cannot be merged there. "
                f"Add device={FALLBACK if trained_on in BITSANDBYTES_DEVICES else trained_on}."
            )

    def _folder_apart(self, path: Path, state: TrainingState) -> RunWriter:
        """Return a folder for another step's exports, so that the run's own exports and results stay as they are."""
        run = self.folder.record
        record = RunRecord(
            model=run["model"],
            data_fingerprint=run["data_fingerprint"],
            command=run["command"],
            training={"steps": state.step, "tokens": sum(line["tokens"] for line in state.history)},
            eval_loss={"before": None, "after": None},
        )
        return RunWriter(path, self.context.store.digests, self.context.reporter, record)


def reopen(run: Run, config: Config, reporter: Reporter, checkpoint: Path | None = None) -> Reopened:
    checkpoint, context = checkpoint or run.checkpoint(), Context(config, reporter)
    check_machine(context)
    _check_same_model(context, run)
    check_model(context)
    check_precision(context, config.model.name, context.model, trains=False)
    if damage := damage_to(checkpoint, context.store.digests):
        raise InputError(
            f"The checkpoint {checkpoint} is damaged ({damage}). Run the run's command again to repair it."
        )
    checkpoint = with_joined_weights(checkpoint, context.store)
    tokens = run.prompt_format.with_settings(
        config.model, config.data, context.data.image_setup(keeps_copies=False), context.store
    )
    folder = RunWriter(run.path, context.store.digests, reporter, run.record)
    return Reopened(str(run.path), with_parent_merged(context), tokens, checkpoint, run, folder)


def _check_same_model(context: Context, run: Run) -> None:
    name = context.config.model.name
    if run.chained_from and not any(user_path(each).exists() for each in (name, name.rsplit("@", 1)[0])):
        raise InputError(f"{run.path} started from the run {name}, which is gone. Add model.name= with its new place.")
    if context.model.weights_digest != run.record["model"]["digest"]:
        raise InputError(
            f"model.name={name} is no longer the model that {run.path} was trained from. "
            "Add model.name= with the original's place."
        )


def with_teacher_merged(context: Context) -> Context:
    """Return a context whose teacher has its weights on disk. If it is a run, that run is merged first."""
    name = context.config.objective.teacher
    return _with_merged(context, name, context.teacher) if name and context.teacher else context


def with_parent_merged(context: Context) -> Context:
    """Do the same for the run that model.name may name."""
    return _with_merged(context, context.config.model.name, context.model)


def _with_merged(context: Context, name: str, files: ModelFiles) -> Context:
    if (run := Run.as_model(name)) is None:
        return context
    if not is_merged(run, context.store):
        # With the lock, the trials of a sweep merge once.
        with RunWriter(run.export_folder, context.store.digests, context.reporter).working():
            run = Run.open(name)
            if not is_merged(run, context.store):
                context.reporter.info(f"Merging {name}, which this run builds on.")
                try:
                    config = merge_config_of(run, context.config, context.device_for(files))
                    reopen(run, config, context.reporter).export(chaining_folder(run))
                except InputError as error:
                    raise cannot_merge(run, error) from None
    # A new context looks the model's files up again, and finds the merged ones.
    return context if model_of(ModelSettings(name), context.store).folder == files.folder else replace(context)


@contextmanager
def guarded(config: Config, output: Path) -> Iterator[None]:
    """Keep the libraries quiet, and explain a failed write, for as long as a command runs."""
    quiet = quiet_libraries(verbose=config.log_level == "debug")
    with quiet, explain_write_failures(Path(config.cache or ""), output), fewer_collections():
        yield


_ALWAYS_OPEN = ("device", "cache", "log_level", "model.name", "model.trust_remote_code")
# How the run was spread over its machine says nothing about this one. Its scorer is for the command to take up.
_LEFT_BEHIND = (
    "engine.",
    "device.cards",
    "device.compile",
    "device.tf32",
    "device.max_tokens",
    "train.optimizer",
    "until",
    "eval.",
)


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def refuse_idle(overrides: Sequence[str], also_open: Sequence[str], subject: str = "a finished run") -> None:
    enforce_command(map(key_of, overrides), (*_ALWAYS_OPEN, *also_open), subject)
    for key in map(key_of, overrides):
        if key in ("engine.nodes", "engine.node_rank", "engine.rendezvous"):
            raise InputError(f"{key} is for training. For several nodes here, start the command with srun or torchrun.")


@contextmanager
def using(
    name: str, overrides: Sequence[str], also_open: Sequence[str] = (), *, is_guarded: bool = True
) -> Iterator[Reopened]:
    """Open a run for a command. `also_open` are the further settings or sections that it has a use for.

    A block that lasts while the user's own code runs should not be `guarded`.
    """
    refuse_idle(overrides, also_open)
    run = Run.open(name)
    run.checkpoint()
    layer = saved_layer(run, lambda key: not key.startswith(_LEFT_BEHIND), asks_for_code=False)
    config = compose(HydraApp(), overrides, base=layer).config
    with ExitStack() as stack:
        with guarded(config, run.path):
            reopened = reopen(run, config, Display(config.log_level), stack.enter_context(_held_checkpoint(run)))
        with guarded(config, run.path) if is_guarded else nullcontext():
            yield reopened


@contextmanager
def _held_checkpoint(run: Run) -> Iterator[Path]:
    """Yield the run's checkpoint. One of a training in progress is copied, since that may move or prune it."""
    if (checkpoint := run.checkpoint()).parent.suffix != ".partial":
        yield checkpoint
        return
    with TemporaryDirectory(prefix=".", dir=run.path, ignore_cleanup_errors=True) as scratch:
        try:
            copy_checkpoint(checkpoint, Path(scratch))
        except FileNotFoundError:
            # It has moved on just now.
            with _held_checkpoint(run) as moved:
                yield moved
        else:
            yield Path(scratch)
