"""A finished run's model, for the commands that use it, and for a run that starts from it."""

import shlex
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from ftpipe.config.compose import compose
from ftpipe.config.hydra_app import HydraApp
from ftpipe.config.saved import saved_layer
from ftpipe.exporters.vllm import vllm_advice
from ftpipe.hardware.selection import Device
from ftpipe.inference.probe_logits import base_logits, probe_checkpoint
from ftpipe.inference.session import Session
from ftpipe.models.quiet import fewer_collections, quiet_libraries
from ftpipe.pipeline.digests import digest_of
from ftpipe.pipeline.errors import InputError, explain_write_failures
from ftpipe.pipeline.files import read_json
from ftpipe.pipeline.reporting import Reporter
from ftpipe.reports.callbacks import finish_reports
from ftpipe.reports.console import Display
from ftpipe.runs.chaining import cannot_merge, chaining_folder, is_merged, model_of
from ftpipe.runs.context import Context
from ftpipe.runs.folder import RECORD, TOKENIZER, RunFolder
from ftpipe.runs.merge_config import merge_config_of
from ftpipe.runs.saved import SavedRun
from ftpipe.runs.settings import Config
from ftpipe.stages.export import export
from ftpipe.stages.preflight import (
    check_exports_possible,
    check_model,
    check_prompts_possible,
    check_same_four_bits,
    check_same_model,
    ready_device,
)
from ftpipe.training.checkpoints import TrainingState, damage_to, read_state
from ftpipe.training.token_info import TokenInfo


@dataclass(frozen=True)
class Reopened:
    saved: SavedRun
    context: Context
    device: Device
    tokens: TokenInfo
    checkpoint: Path
    folder: RunFolder

    def session(self, longest: int = 0) -> Session:
        tokens = replace(self.tokens, longest=max(self.tokens.longest, longest))
        return Session(self.context, self.device, tokens, trains=False)

    def export(self, destination: Path | None = None) -> None:
        """Export to `destination`, or else to where this step's exports belong."""
        context, state = self.context, read_state(self.checkpoint)
        destination = destination or self.saved.export_folder
        is_the_result = destination == self.folder.path
        folder = self.folder if is_the_result else self._folder_apart(destination, state)
        check_same_four_bits(context, self.device, trained_on=self.folder.record["device"])
        check_exports_possible(context, self.device, folder.path)
        check_prompts_possible(context, self.tokens)
        with closing(self.session()) as session:
            probed = probe_checkpoint(session, self.checkpoint, base_logits(session))
        try:
            exported = export(context, self.device, self.tokens, probed, folder, self.folder)
            if is_the_result and folder.record["status"] == "failed" and "train" in folder.record["stages"]:
                # Its export was all that failed.
                folder.record.pop("error", None)
                folder.update(status="done")
        finally:
            finish_reports(context, self.folder)
        context.reporter.info(f"Step {state.step:,} is exported to {folder.path}: {exported.summary}")
        command = f"ftpipe export {shlex.quote(self.saved.name)}"
        if advice := vllm_advice(folder.record["exports"], context.config.export.wanted, folder.path, command):
            context.reporter.info(advice)

    def _folder_apart(self, path: Path, state: TrainingState) -> RunFolder:
        """The run's own exports stay as they are, and so do its results, which are not this step's."""
        folder = RunFolder(path, self.context.store.digests)
        folder.record = {
            **{name: self.folder.record.get(name) for name in ("model", "data_fingerprint", "command")},
            "training": {"steps": state.step, "tokens": sum(line["tokens"] for line in state.history)},
            "eval_loss": {"before": None, "after": None},
            "exports": (read_json(folder.path / RECORD) or {}).get("exports", {}),
        }
        return folder


def reopen(run: SavedRun, config: Config, reporter: Reporter) -> Reopened:
    checkpoint = run.checkpoint()
    device = ready_device(config, reporter)
    context = Context(config, reporter)
    check_same_model(context, run)
    check_model(context, device)
    if damage := damage_to(checkpoint, context.store.digests):
        raise InputError(
            f"The checkpoint {checkpoint} is damaged ({damage}). Run the run's command again to repair it."
        )
    merge_parent_run(context, device)
    folder = RunFolder(run.path, context.store.digests)
    folder.record = run.record
    tokens = TokenInfo.from_json(run.record["tokens"], run.path / TOKENIZER)
    return Reopened(run, context, device, tokens, checkpoint, folder)


def merge_parent_run(context: Context, device: Device) -> None:
    """Where model.name is a run, have its merged model in its folder. Call this before the weights are used."""
    config, store = context.config, context.store
    if (run := SavedRun.as_model(config.model.name)) is None:
        return
    if not is_merged(run, store):
        # The lock that a run holds on its folder. The trials of a sweep merge once.
        with store.lock(digest_of(str(run.export_folder.resolve()))[:32], str(run.export_folder)):
            run = SavedRun.open(config.model.name)
            if not is_merged(run, store):
                context.reporter.info(f"Merging {config.model.name}, which this run starts from.")
                try:
                    reopen(run, merge_config_of(run, config, device), context.reporter).export(chaining_folder(run))
                except InputError as error:
                    raise cannot_merge(run, error) from None
    context.model = model_of(config.model, store)


_ALWAYS_OPEN = ("device", "cache", "log_level", "model.name", "model.trust_remote_code")
# How the run was spread over its machine says nothing about this one.
_LEFT_BEHIND = (
    "engine.",
    "device.cards",
    "device.compile",
    "device.tf32",
    "device.max_tokens",
    "train.optimizer",
    "until",
)


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


@contextmanager
def using(name: str, overrides: Sequence[str], also_open: Sequence[str] = ()) -> Iterator[Reopened]:
    """`also_open` are the further settings, or sections of them, that this command has a use for."""
    open_to = (*_ALWAYS_OPEN, *also_open)
    for key in map(key_of, overrides):
        if not f"{key}.".startswith(tuple(f"{each}." for each in open_to)):
            raise InputError(f"{key} has no effect on a finished run here. You can set: {', '.join(sorted(open_to))}.")
    run = SavedRun.open(name)
    run.checkpoint()
    config = compose(HydraApp(), overrides, base=saved_layer(run, lambda key: not key.startswith(_LEFT_BEHIND))).config
    quiet = quiet_libraries(verbose=config.log_level == "debug")
    with quiet, explain_write_failures(run.path, Path(config.cache or "")), fewer_collections():
        yield reopen(run, config, Display(config.log_level))
