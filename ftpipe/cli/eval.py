"""Compare tuned models with their base models and each other, by held-out loss, perplexity and answer score."""

import json
from argparse import BooleanOptionalAction
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ftpipe.cli.arguments import new_tokens, subcommand_parser
from ftpipe.cli.finished_runs import runs_named
from ftpipe.commands.eval import Comparison, evaluate_named
from ftpipe.config.overrides import key_of, literal
from ftpipe.pipeline.errors import InputError
from ftpipe.reports.console import Display, printable
from ftpipe.reports.summary import comparison_table, evaluation_table, label_table
from ftpipe.runs.run import REPORT, Run
from ftpipe.scorers.function import names_a_function
from ftpipe.scorers.settings import SCORE_NAMES
from ftpipe.scorers.statistics import paired_difference


class _Scorers:
    """argparse's `choices` for --score: the built-in scorers' names, and any FILE.py:NAME."""

    def __iter__(self) -> Iterator[str]:
        return iter((*SCORE_NAMES, "FILE.py:NAME"))

    def __contains__(self, name: object) -> bool:
        return name in SCORE_NAMES or names_a_function(name)


def main(arguments: list[str]) -> int:
    parser = subcommand_parser("eval", __doc__)
    parser.add_argument("run", metavar="RUN", help="a run, RUN@STEP, or a folder of runs such as a sweep's")
    parser.add_argument(
        "more", nargs="*", metavar="RUN|key=value", help="such as data.path=test.csv data.eval_rows=100"
    )
    how = parser.add_mutually_exclusive_group()
    how.add_argument("--score", choices=_Scorers(), help="how answers are scored (as in the run, or else auto)")
    how.add_argument("--regex", metavar="PATTERN", help="score by this pattern's group, in its last match")
    parser.add_argument("--max-new-tokens", type=new_tokens, metavar="N", help="the longest answer (by the data's own)")
    parser.add_argument("--card", action=BooleanOptionalAction, help="add the result to the model card, or remove it")
    parser.add_argument("--json", action="store_true", help="print the result as JSON; of several runs, a list")
    options, display = parser.parse_intermixed_args(arguments), Display()
    if options.max_new_tokens and options.score in ("none", "choice"):
        raise InputError(
            f"--max-new-tokens has no effect with --score {options.score}, which writes no answers. Remove it."
        )
    overrides = [each for each in options.more if "=" in each and not Run.exists(each)]
    for name in ("score", "regex", "max_new_tokens"):
        if (value := getattr(options, name)) is not None:
            if f"eval.{name}" in map(key_of, overrides):
                raise InputError(f"--{name.replace('_', '-')} and eval.{name} mean the same. Keep one of them.")
            overrides.append(f"eval.{name}={literal(value)}")
    named = [options.run, *(each for each in options.more if each not in overrides)]
    names, evaluations = runs_named(named, display), {}
    is_one = len(named) == 1 and Run.exists(options.run)
    for name in names:
        if not is_one:
            display.info(f"Evaluating {name}")
        evaluations[name] = evaluate_named(name, Run.open(name), overrides, display, in_card=options.card)
    if not is_one:
        _show_several(evaluations, options.json, display)
        return 0
    model, result = evaluations[names[0]].model, evaluations[names[0]].result
    tables = [label_table(result)] if result.get("labels") else []
    tables.append(evaluation_table(result, model.context.config.objective.build()))
    print(json.dumps(result) if options.json else printable("\n\n".join(tables)), flush=True)
    if result["metric"]:
        folder = Path(model.name)
        model.context.reporter.info(
            f"\nThe worst mistakes are in {folder / REPORT}. Every answer is in {folder / result['answers']}."
        )
    return 0


def _show_several(evaluations: dict[str, Comparison], as_json: bool, display: Display) -> None:
    """Print a table for each set of runs that were measured alike."""
    groups: dict[str, dict[str, Comparison]] = {}
    for name, each in evaluations.items():
        groups.setdefault(each.scores_key or each.loss_key, {})[name] = each
    results, tables = list[dict[str, Any]](), list[str]()
    for group in groups.values():
        ranked = _best_first(group)
        results += [{**each, "table": len(tables)} for each in ranked]
        bases = {name: each.model.context.model.weights_digest for name, each in group.items()}
        tables.append(comparison_table(ranked, bases, with_losses=_have_one_loss(group)))
    print(json.dumps(results) if as_json else printable("\n\n".join(tables)), flush=True)
    if len(groups) > 1:
        display.warn(
            "These runs differ in their rows or their scorer, or in what their loss means, so only those in one table "
            "can be compared. For a single table, add data.path= and --score."
        )
    if any(each["against_best"] for each in results):
        display.info("\nRuns are compared with the best row by row. Where that interval holds 0, it may be chance.")


def _have_one_loss(group: dict[str, Comparison]) -> bool:
    return len({each.loss_key for each in group.values()}) == 1


def _best_first(group: dict[str, Comparison]) -> list[dict[str, Any]]:
    """Return the runs' results in order, each with its score's paired difference from the best run's."""

    def standing(name: str) -> tuple[float, float]:
        tuned = group[name].result["tuned"]
        return -(tuned["score"] or 0), tuned.get("loss", -tuned.get("reward", 0)) if _have_one_loss(group) else 0

    names = sorted(group, key=standing)
    gaps = {name: paired_difference(group[name].scores, group[names[0]].scores) for name in names[1:]}
    return [{"run": name, **group[name].result, "against_best": gaps.get(name)} for name in names]
