"""Say what a run would do and need, without weights or an accelerator. It takes the run's own overrides."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ftpipe.cli.arguments import byte_count, subcommand_parser
from ftpipe.commands.plan import plan_chain
from ftpipe.commands.run import announced
from ftpipe.config.hydra_app import HydraApp, add_config_flags
from ftpipe.config.sweep import first_trial
from ftpipe.inference.banner import checkpointing_in_words
from ftpipe.models.library_setup import fewer_collections, quiet_libraries
from ftpipe.pipeline.errors import explain_write_failures
from ftpipe.pipeline.reporting import count, duration, size
from ftpipe.reports.console import printable


def main(arguments: list[str]) -> int:
    parser = subcommand_parser("plan", __doc__)
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="such as +recipe=llama_qlora device=cuda")
    parser.add_argument("--memory", type=byte_count, metavar="SIZE", help="plan for a device with this much: 24GB")
    parser.add_argument("--json", action="store_true", help="print the plan as JSON")
    add_config_flags(parser)
    options = parser.parse_intermixed_args(arguments)
    composed = first_trial(HydraApp(options.config_dir, options.config_name), options.overrides)
    config, display = composed.config, announced(composed)
    quiet = quiet_libraries(verbose=config.log_level == "debug")
    with quiet, explain_write_failures(Path(config.cache or "")), fewer_collections():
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


def _lines(plan: dict[str, Any]) -> Iterator[str]:
    for name, stage in plan["stages"].items():
        yield f"{name:<9} {stage['status']}" + (f" ({stage['reason']})" if stage["reason"] else "")
    trained, about = plan["trainable_parameters"], "about " * bool(plan["sampled_rows"])
    yield f"\nmodel     {plan['model']}"
    yield f"trainable {trained:,} parameters; the model has {plan['parameters']:,}"
    if plan["objective_note"]:
        yield f"objective {plan['objective']}. {plan['objective_note']}"
    ranks = f", {count(plan['ranks'], 'rank')} under {plan['engine']}" if plan["ranks"] > 1 else ""
    absent = "" if plan["device_is_here"] else " (not on this machine)"
    yield f"device    {plan['device']}{absent}, {plan['precision']}{ranks}"
    of_all = f" of {plan['available_rows']:,}" if (plan["available_rows"] or 0) > plan["rows"] else ""
    yield f"rows      {about}{plan['rows']:,}{of_all} for training, {plan['eval_rows']:,} for evaluation"
    if plan["images"]:
        yield f"images    {about}{plan['images']:,}"
    sampled = f"; judging by the first {count(plan['sampled_rows'], 'row')}" if about else ""
    yield f"steps     {about}{plan['steps']:,}"
    about = "up to " if plan["samples_completions"] else about
    yield f"tokens    {about}{plan['tokens']:,}, at most {plan['longest']:,} in a sequence{sampled}"
    checkpointing = checkpointing_in_words(plan["checkpointed_share"], plan["offloads_activations"])
    yield f"batching  micro-batches of up to {plan['max_tokens']:,} tokens, gradient checkpointing {checkpointing}"

    memory, disk, time = plan["memory"], plan["disk"], plan["time"]
    verdict = "add --memory 24GB, or your GPU's, to see whether that fits"
    if memory["available"]:
        verdict = f"{'fits' if memory['fits'] else 'does not fit'} in {size(memory['available'])}"
    yield f"\nmemory    {size(memory['peak'])} at the peak{' for each rank' * bool(ranks)}; {verdict}"
    yield from _parts(memory["parts"])
    yield f"disk      up to {size(disk['total'])}" if disk["total"] else "disk      nothing more"
    yield from _parts(disk["parts"])
    if time is None:
        like = f"a run of {plan['objective']}" if plan["samples_completions"] else "a run"
        yield f"time      unknown until {like} on this device has used this cache"
    elif time["seconds"]:
        about = "up to" if plan["samples_completions"] else "about"
        yield f"time      {about} {duration(time['seconds'])} of steps, {time['basis']}"
    yield f"folder    {plan['path']}"


def _parts(parts: dict[str, int]) -> Iterator[str]:
    return (f"  {name:<12}{size(amount):>10}" for name, amount in parts.items())
