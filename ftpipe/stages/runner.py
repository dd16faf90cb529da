"""The list of stages, and the two walks over it: a run, and the preview that `ftpipe plan` prints.

The data stages write only to the cache. Once they have run, training's key is known, and with it the run folder.
"""

import shlex
import time
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, Protocol, cast

from ftpipe.data.prompt_format import PromptFormat
from ftpipe.distributed.driver import serve_as_node, worker_group
from ftpipe.distributed.rpc import ExitStatus, WorkerGroup
from ftpipe.estimate.resources import warn_of_shortages
from ftpipe.inference.loaded_model import LoadedModel
from ftpipe.inference.loader import ModelSpec, Training
from ftpipe.objective_runtime import ObjectiveRuntime
from ftpipe.pipeline.files import user_path
from ftpipe.pipeline.reporting import duration
from ftpipe.pipeline.store import CacheState, Entry
from ftpipe.reports.monitor import Monitor
from ftpipe.runs.context import Context
from ftpipe.runs.expectations import check_result
from ftpipe.runs.settings import Config
from ftpipe.runs.writer import RunWriter
from ftpipe.stages.banner import print_banner
from ftpipe.stages.bound import Bounded, bound
from ftpipe.stages.evaluation import HeldOut, held_out_scoring, paired_answers
from ftpipe.stages.export import ProbedCheckpoint, base_logits, export, peek_exports, probe_checkpoint
from ftpipe.stages.identity import confirmed_run
from ftpipe.stages.preflight import check_bounded, check_output, check_prepared, check_tokenized
from ftpipe.stages.prepare import Prepared, prepare
from ftpipe.stages.records import (
    claim_folder,
    record_round,
    record_rows,
    record_stage,
    record_tokenizer,
    record_training,
    recorded_round,
    recording_status,
)
from ftpipe.stages.tokenize import Tokenized, peek_tokens, tokenize, tokenize_sample
from ftpipe.stages.train import Pause, Paused, batches_of, peek_training, train, train_task, with_checkpoints_tokens
from ftpipe.training.checkpoints import read_state
from ftpipe.training.loop import OnStep


@dataclass(frozen=True)
class RunOptions:
    """Options that the calling command gives a run, apart from its config."""

    # The start of the run folder's name, and the command line for run.json.
    name: str = ""
    command: str = ""
    # Whether `output` is the parent of the run folder, as in a sweep or a chain.
    is_under_output: bool = False
    is_trial: bool = False
    # A prefix for each printed line, where several trials write to one terminal.
    label: str = ""
    on_step: OnStep | None = None
    pause: Pause | None = None

    @property
    def halving_share(self) -> float | None:
        """Return the share of its steps that a trial trains in this round of halving."""
        return self.pause.share if self.pause else None


class StageResult(Protocol):
    @property
    def entry(self) -> Entry: ...

    @property
    def summary(self) -> str: ...


@dataclass(frozen=True)
class Trained:
    entry: Entry
    summary: str
    probed: ProbedCheckpoint
    prompt_format: PromptFormat


@dataclass(frozen=True)
class RunState:
    """A stage's input: the run's context and options, and the results of the stages before it."""

    context: Context
    options: RunOptions
    results: Mapping[str, StageResult] = field(default_factory=dict)
    workers: WorkerGroup | None = None
    # Holds the run folder. None until the data stages have run.
    monitor: Monitor | None = None

    @property
    def prepared(self) -> Prepared:
        return cast(Prepared, self.results["prepare"])

    @property
    def bounded(self) -> Bounded:
        return cast(Bounded, self.results["bound"])

    @property
    def tokenized(self) -> Tokenized:
        return cast(Tokenized, self.results["tokenize"])

    def with_result(self, stage: str, result: StageResult) -> "RunState":
        return replace(self, results={**self.results, stage: result})


class Stage(NamedTuple):
    """One stage of a run. Its `run` returns the cache entry, which has the key, and a summary line."""

    name: str
    run: Callable[[RunState], StageResult]
    # Refuses settings that are wrong for this stage's result, such as eval.score without held-out rows.
    check: Callable[[RunState], None] = lambda state: None
    # For `plan`: says whether the stage is cached, and why not. If this is None, `plan` runs the stage.
    peek: Callable[[RunState], tuple[CacheState, str]] | None = None
    # For `plan`: runs the stage on a sample, in a temporary folder, to get a result to check and estimate from.
    sample: Callable[[RunState, Path], StageResult] | None = None


def _train_and_evaluate(state: RunState) -> Trained:
    """Evaluate the base, train, and evaluate the result. Evaluations are cached apart from training."""
    assert state.monitor
    started, context, folder = time.perf_counter(), state.context, state.monitor.folder
    scoring = held_out_scoring(context, state.prepared, state.bounded, state.tokenized)
    tokenized = with_checkpoints_tokens(context, state.tokenized, folder)
    record_tokenizer(folder, tokenized.prompt_format)
    will_train, estimate = context.store.peek(train_task(context))[0] != "cached", None
    if will_train:
        estimate = warn_of_shortages(context, tokenized.train, batches_of(context, tokenized.train).steps, folder.path)

    config = context.config
    training = Training(
        settings=config.train,
        objective=config.objective.build(),
        seed=config.seed,
        keeps_base=state.options.is_trial,
        on_load=print_banner,
    )
    model = LoadedModel(ModelSpec.of_run(context, tokenized.prompt_format, training), state.workers)
    with closing(model), closing(ObjectiveRuntime(context, model)) as runtime:
        runtime.set_up(tokenized.train, folder, will_train=will_train)
        held_out = HeldOut(runtime, tokenized, scoring)
        runtime.free_memory()
        before = held_out.evaluate(model)
        answers_before = held_out.sample_answers(model, before)
        base = base_logits(model)
        held_out.record(folder, before)
        try:
            entry = train(runtime, tokenized, held_out, state.monitor, state.options.pause)
        except Paused as paused:
            _end_round(state, held_out, paused, model.at(paused.checkpoint))
        final, chosen = (entry.folder / entry.result[name] for name in ("checkpoint", "chosen"))
        if state.options.halving_share:
            # Training ended within the round, by stopping early or in an earlier command.
            _end_round(state, held_out, Paused(None if entry.status == "cached" else final), model.at(chosen))
        tuned = model.at(chosen)
        after = held_out.evaluate(tuned)
        folder.update(answers=paired_answers(answers_before, held_out.sample_answers(tuned, after)))
        probed = probe_checkpoint(tuned, base)
    if state.workers:
        # Free the workers' memory for the export.
        state.workers.close(ExitStatus())

    if estimate and not tokenized.prompt_format.has_images:
        estimate.note_speed(read_state(final), entry.result["facts"]["hardware"])
    held_out.record(folder, before, after)
    summary = record_training(context, folder, entry, held_out, after)
    check_result(context, folder)
    return Trained(replace(entry, seconds=time.perf_counter() - started), summary, probed, tokenized.prompt_format)


def _end_round(state: RunState, held_out: HeldOut, paused: Paused, model: LoadedModel) -> NoReturn:
    """Raise `paused`. In a round of halving, first evaluate the checkpoint that the trial is ranked by."""
    assert state.monitor
    if share := state.options.halving_share:
        figures = None
        if paused.step:
            figures = {"step": paused.step, **held_out.metrics(held_out.evaluate(model))}
        record_round(state.context, state.monitor.folder, share, figures)
    raise paused


def _export(state: RunState) -> StageResult:
    assert state.monitor
    trained = cast(Trained, state.results["train"])
    return export(state.context, trained.prompt_format, trained.probed, state.monitor.folder)


STAGES = (
    Stage(
        "prepare",
        run=lambda state: prepare(state.context.data),
        check=lambda state: check_prepared(state.context, state.prepared, folder_for(state.context, state.options)),
    ),
    Stage(
        "bound",
        run=lambda state: bound(state.context.data, state.prepared),
        check=lambda state: check_bounded(state.context, state.bounded),
    ),
    Stage(
        "tokenize",
        run=lambda state: tokenize(state.context.data, state.prepared, state.bounded),
        check=lambda state: check_tokenized(state.context, state.tokenized, state.options.halving_share),
        peek=lambda state: peek_tokens(state.context.data, state.bounded),
        sample=lambda state, scratch: tokenize_sample(state.context.data, state.prepared, state.bounded, scratch),
    ),
    Stage(
        "train",
        run=_train_and_evaluate,
        peek=lambda state: peek_training(state.context, folder_for(state.context, state.options)),
    ),
    Stage(
        "export",
        run=_export,
        peek=lambda state: peek_exports(state.context, state.tokenized, train_task(state.context)),
    ),
)
_DATA_STAGES = 3


def stages_until(last: str) -> tuple[Stage, ...]:
    return STAGES[: [stage.name for stage in STAGES].index(last) + 1]


def folder_for(context: Context, options: RunOptions) -> Path:
    """Return the run folder. Where rows have images, the key in its name is final only once they are tokenized."""
    if run := confirmed_run(context):
        return run.path
    output = context.config.output
    if output and not options.is_under_output:
        return user_path(output)
    return user_path(output or "runs") / f"{options.name}-{train_task(context).key[:8]}"


def run_stages(context: Context, options: RunOptions) -> dict[str, Any]:
    """Run the stages up to `until`, and return run.json's record.

    The record also has the folder as `path` and, in a round of halving, the trial's held-out figures as `paused`.
    """
    started, config, share = time.perf_counter(), context.config, options.halving_share
    if config.engine.node_rank and config.trains:
        return serve_as_node(context, train_task(context))
    check_output(context, folder_for(context, options))
    stages = stages_until(config.until)
    # Other nodes join now, so that they do not time out while this one tokenizes, and hear of its errors.
    with worker_group(context, train_task(context)) as workers:
        state = RunState(context, options, workers=workers)
        for stage in stages[:_DATA_STAGES]:
            state = _run_stage(stage, state)

        path = folder_for(context, options)
        folder = RunWriter(path, context.store.digests, context.reporter)
        # Taking the folder's lock already writes there.
        folder.refuse_others(train_task(context).key)
        if not (share and "rounds" in folder.record and recorded_round(context, share)):
            with folder.working():
                claim_folder(context, folder, _command_for(config, options, path))
                monitor = Monitor(context, folder, options.on_step)
                with closing(monitor), recording_status(folder, context.reporter, started):
                    _run_in_folder(stages[_DATA_STAGES:], replace(state, monitor=monitor))
    paused = {"paused": (recorded_round(context, share) or {}).get("figures")} if share else {}
    return {**folder.record, "path": str(path.absolute()), **paused}


def preview_stages(state: RunState, scratch: Path) -> tuple[RunState, dict[str, tuple[CacheState, str]]]:
    """Walk all the stages in a dry run. Return the data stages' results, and each stage's cache state and reason."""
    found: dict[str, tuple[CacheState, str]] = {}
    for stage in STAGES:
        if not stage.peek:
            result = stage.run(state)
            found[stage.name] = ("cached" if result.entry.status == "cached" else "new"), result.entry.reason
        else:
            found[stage.name] = stage.peek(state)
            if not stage.sample:
                continue
            result = stage.run(state) if found[stage.name][0] == "cached" else stage.sample(state, scratch)
        state = state.with_result(stage.name, result)
        stage.check(state)
    return state, found


def _run_stage(stage: Stage, state: RunState) -> RunState:
    result = stage.run(state)
    entry = result.entry
    how = "" if entry.status == "cached" else f" in {duration(entry.seconds)} ({entry.reason})"
    state.context.reporter.info(f"{stage.name:<9} {entry.status}{how}: {result.summary}")
    state = state.with_result(stage.name, result)
    stage.check(state)
    return state


def _run_in_folder(stages: tuple[Stage, ...], state: RunState) -> None:
    """Record what the data stages did, then run and record the remaining stages."""
    monitor = state.monitor
    assert monitor
    if "tokenize" in state.results:
        record_rows(state.context, monitor, state.bounded, state.tokenized)
    for name, result in state.results.items():
        record_stage(monitor.folder, name, result.entry)
    for stage in stages:
        state = _run_stage(stage, state)
        record_stage(monitor.folder, stage.name, state.results[stage.name].entry)


def _command_for(config: Config, options: RunOptions, folder: Path) -> str:
    """Return the command for run.json. A trial's is the one that would run it alone, into the same folder."""
    if not options.is_trial:
        return options.command
    words = [word for word in shlex.split(options.command) if not word.startswith(("output=", "sweep.halving="))]
    return shlex.join([*words, f"output={folder}"] if config.output else words)
