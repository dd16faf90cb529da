"""Estimate a run's steps, memory, disk and time from its overrides, without loading weights or needing a GPU."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ftpipe.cli.arguments import byte_count, subcommand_parser
from ftpipe.commands.run import checked_context, make_display, resolve_chain
from ftpipe.config.compose import Composed
from ftpipe.config.hydra_app import HydraApp, add_config_flags
from ftpipe.config.sweep_plan import first_trial
from ftpipe.data.sequences import Row
from ftpipe.estimate import ResourceEstimate
from ftpipe.pipeline.progress import Reporter, count, duration, size
from ftpipe.reports.console import printable
from ftpipe.runs.context import command_scope
from ftpipe.runs.lineage import Continuation
from ftpipe.stages.banner import checkpointing_in_words
from ftpipe.stages.chosen_settings import describe_chosen
from ftpipe.stages.preflight import check_exports, check_output
from ftpipe.stages.ratings import objective_on
from ftpipe.stages.run_identity import folder_for
from ftpipe.stages.runner import RunState, preview_stages, stages_until
from ftpipe.stages.train import batches_of, saved_step
from ftpipe.training.objective import sampling_limit
from ftpipe.training.schedule import TokenRows

# A shard stores an id and a label for each token.
_BYTES_PER_TOKEN = 5
_STATUS_WORDS = {"new": "will run", "partial": "will resume", "cached": "cached"}


def main(arguments: list[str]) -> int:
    parser = subcommand_parser("plan", __doc__)
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="such as +recipe=llama_qlora device=cuda")
    parser.add_argument("--memory", type=byte_count, metavar="SIZE", help="plan for a device with this much: 24GB")
    parser.add_argument("--json", action="store_true", help="print the plan as JSON")
    add_config_flags(parser)
    options = parser.parse_intermixed_args(arguments)
    composed = first_trial(HydraApp(options.config_dir, options.config_name), options.overrides)
    display = make_display(composed)
    with command_scope(composed.config, Path.cwd()):
        *earlier, last = plans = plan_chain(composed, display, options.memory)
    texts = ["\n".join(_lines(plan)) for plan in plans]
    if earlier:
        texts = [
            f"Run {at + 1} of {len(plans)} in the chain: {plans[at]['name']}\n{text}" for at, text in enumerate(texts)
        ]
    print(json.dumps({**last, "earlier": earlier}) if options.json else printable("\n\n".join(texts)), flush=True)
    for warning in (each for plan in plans for each in plan["warnings"]):
        display.warn(warning)
    return 0


@dataclass(frozen=True)
class _RepeatedRows:
    """A sample of tokenized rows, repeated to `total` rows so that it stands in for all the data."""

    sample: TokenRows
    total: int

    def __len__(self) -> int:
        return self.total

    @property
    def longest(self) -> int:
        return self.sample.longest

    def row(self, index: int) -> Row:
        return self.sample.row(index % len(self.sample))

    def lengths(self) -> NDArray[np.int64]:
        return np.resize(self.sample.lengths(), self.total)


def plan_chain(composed: Composed, reporter: Reporter, memory: int | None) -> list[dict[str, Any]]:
    """Estimate a run and any runs that must precede it, using base models in place of those not yet trained."""
    plans: list[dict[str, Any]] = []
    for run, has_its_model in resolve_chain(composed):
        with TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            waits_for = None if has_its_model else plans[-1]["name"]
            plans.append(_plan_run(run, reporter, memory, waits_for, Path(scratch)))
    return plans


def _plan_run(
    composed: Composed, reporter: Reporter, memory: int | None, waits_for: str | None, scratch: Path
) -> dict[str, Any]:
    """Return one run's estimates, as --json prints them. `waits_for` names a run that must be trained first."""
    context = checked_context(composed, reporter, is_dry_run=True)
    config = context.config
    if not waits_for:
        check_output(context)
    elif config.until == "export":
        check_exports(context, folder_for(context))
    state, found = preview_stages(context, scratch)
    waited_for_rows, context = context.unresolved_train is not None, state.context
    config, is_estimated = context.config, waited_for_rows and state.tokenized.sampled_rows and not context.same_run
    if waited_for_rows and not waits_for:
        check_output(context)
    folder, has_tokens = folder_for(context), found["tokenize"][0] == "cached"
    if waits_for:
        found |= dict.fromkeys(("tokenize", "train", "export"), ("new", f"{waits_for} runs first"))
    stages = {name: {"status": _STATUS_WORDS[status], "reason": why or None} for name, (status, why) in found.items()}

    bounded, tokenized, rows = state.bounded, state.tokenized, _all_rows(state)
    estimate = ResourceEstimate(context, rows, memory, len(tokenized.train))
    batches, objective, images = batches_of(context, rows), estimate.setup.objective, estimate.images.count
    samples_completions = sampling_limit(objective) > 0
    epochs, rest = divmod(batches.total_rows, len(rows))
    tokens = epochs * int(rows.lengths().sum()) + int(rows.lengths()[:rest].sum())
    if samples_completions:
        tokens = int(batches.total_rows * estimate.tokens_per_row)
    origin = Continuation.of(config)
    steps_done = max(0 if waits_for else saved_step(context), origin.state.step if origin else 0)
    share_left = 0 if found["train"][0] == "cached" else 1 - steps_done / batches.steps

    path = str(folder)
    if context.has_keyed_folder:
        # The key at the end of the name is unknown until the parent is trained, and all the rows and images are read.
        if waits_for:
            path = path[:-8] + "…"
        elif is_estimated or (images and not has_tokens):
            path = path[:-8] + "*"
    disk = _disk(estimate, rows, batches.steps, {name for name, (status, _) in found.items() if status == "cached"})
    execution, change = estimate.memory.execution, estimate.smallest_change if estimate.fits is False else None
    return {
        "name": composed.name,
        "path": path,
        "stages": {stage.name: stages[stage.name] for stage in stages_until(config.until)},
        "model": f"the result of {waits_for}" if waits_for else context.model.name,
        "parameters": estimate.stats.parameters,
        "trainable_parameters": estimate.parameter_counts[0],
        "device": context.device.kind,
        "precision": context.device.precision,
        "device_is_here": not context.device.type.find().obstacle,
        "ranks": estimate.ranks,
        "rows": len(rows),
        "available_rows": bounded.train.length,
        "eval_rows": bounded.entry.result["eval_rows"],
        "overlap": tokenized.overlap,
        "steps": batches.steps,
        "may_stop_early": config.train.early_stopping is not None,
        "chosen": context.chosen,
        "tokens": tokens,
        "images": images,
        "engine": config.engine.name,
        "longest": rows.longest + sampling_limit(objective),
        "objective": config.objective.name,
        "objective_note": objective_on(context, bounded).notes(tokenized.train).about,
        "samples_completions": samples_completions,
        "sampled_rows": tokenized.sampled_rows,
        "max_tokens": execution.max_tokens,
        "gradient_checkpointing": execution.gradient_checkpointing,
        "checkpointed_share": execution.recomputation[0],
        "offloads_activations": execution.offloads_activations,
        "memory": {
            "peak": estimate.memory.peak,
            "parts": estimate.memory.parts,
            "available": estimate.free_bytes,
            "fits": estimate.fits,
            "change": change and change[0],
        },
        "disk": {"total": sum(disk.values()), "parts": {part: amount for part, amount in disk.items() if amount}},
        "time": estimate.time(tokens, batches.total_rows / len(rows), share_left),
        "warnings": list(filter(None, [estimate.shortage(), estimate.disk_shortage(batches.steps, folder)])),
    }


def _all_rows(state: RunState) -> TokenRows:
    """Return the training rows. If only a sample was tokenized, repeat it to the estimated number of usable rows."""
    rows = state.tokenized.train
    return _RepeatedRows(rows, state.usable_rows) if state.tokenized.sampled_rows else rows


def _disk(estimate: ResourceEstimate, rows: TokenRows, steps: int, cached: set[str]) -> dict[str, int]:
    """Return the bytes that the run will write, by category, leaving out the stages in `cached`."""
    disk, tokens = estimate.disk(steps), int(rows.lengths().sum())
    if "tokenize" not in cached:
        disk["tokens"] = tokens * _BYTES_PER_TOKEN
    if "train" in cached:
        return disk | {"checkpoints": 0, "exports": 0 if "export" in cached else disk["exports"]}
    disk |= estimate.images.disk_bytes()
    for need in estimate.needs:
        disk |= need.disk_bytes(rows)
    return disk


def _lines(plan: dict[str, Any]) -> Iterator[str]:
    """Yield the plan as lines of text."""
    for name, stage in plan["stages"].items():
        yield f"{name:<9} {stage['status']}" + (f" ({stage['reason']})" if stage["reason"] else "")
    trained, about = plan["trainable_parameters"], "about " if plan["sampled_rows"] else ""
    yield f"\nmodel     {plan['model']}"
    yield f"trainable {trained:,} parameters; the model has {plan['parameters']:,}"
    if plan["objective_note"]:
        yield f"objective {plan['objective']}. {plan['objective_note']}"
    ranks = f", {count(plan['ranks'], 'rank')} under {plan['engine']}" if plan["ranks"] > 1 else ""
    absent = "" if plan["device_is_here"] else " (not on this machine)"
    yield f"device    {plan['device']}{absent}, {plan['precision']}{ranks}"
    of_all = f" of {plan['available_rows']:,}" if (plan["available_rows"] or 0) > plan["rows"] else ""
    overlap = f", of which at least {plan['overlap']:,} overlap training" if plan["overlap"] else ""
    yield f"rows      {about}{plan['rows']:,}{of_all} for training, {plan['eval_rows']:,} for evaluation{overlap}"
    if plan["images"]:
        yield f"images    {about}{plan['images']:,}"
    sampled = f"; judging by the first {count(plan['sampled_rows'], 'row')}" if about else ""
    yield f"steps     {'at most ' if plan['may_stop_early'] else ''}{about}{plan['steps']:,}"
    if plan["chosen"]:
        yield f"chosen    {describe_chosen(plan['chosen'], indent=10)}"
    about = "up to " if plan["samples_completions"] else about
    yield f"tokens    {about}{plan['tokens']:,}, at most {plan['longest']:,} in a sequence{sampled}"
    checkpointing = checkpointing_in_words(plan["checkpointed_share"], plan["offloads_activations"])
    yield f"batching  micro-batches of up to {plan['max_tokens']:,} tokens, gradient checkpointing {checkpointing}"

    memory, disk, time = plan["memory"], plan["disk"], plan["time"]
    verdict = "add --memory 24GB, or your GPU's, to see whether that fits"
    if memory["available"]:
        verdict = f"{'fits' if memory['fits'] else 'does not fit'} in {size(memory['available'])}"
    yield f"\nmemory    {size(memory['peak'])} at the peak{' for each rank' if ranks else ''}; {verdict}"
    yield from _parts(memory["parts"])
    yield f"disk      up to {size(disk['total'])}" if disk["total"] else "disk      nothing more"
    yield from _parts(disk["parts"])
    if time is None:
        like = f"a run of {plan['objective']}" if plan["samples_completions"] else "a run"
        yield f"time      unknown until {like} on this device has used this cache"
    elif time["seconds"]:
        about = "at most" if plan["samples_completions"] or plan["may_stop_early"] else "about"
        yield f"time      {about} {duration(time['seconds'])} of steps, {time['basis']}"
    yield f"folder    {plan['path']}"


def _parts(parts: dict[str, int]) -> Iterator[str]:
    return (f"  {name:<12}{size(amount):>10}" for name, amount in parts.items())
