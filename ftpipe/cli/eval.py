"""Compare tuned models with their base models and each other, by held-out loss, perplexity and answer score."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ftpipe.cli.arguments import positive, subcommand_parser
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
    parser.add_argument("--max-new-tokens", type=positive, metavar="N", help="the longest answer (by the data's own)")
    parser.add_argument("--card", action="store_true", help="put the result into the model card; without, take it out")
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
    """Print the runs best first, each with its score's paired difference from the best run's."""

    def standing(name: str) -> tuple[float, float]:
        tuned = evaluations[name].result["tuned"]
        return float("inf") if tuned["score"] is None else -tuned["score"], tuned.get("loss", -tuned.get("reward", 0))

    best = evaluations[min(evaluations, key=standing)]
    results: list[dict[str, Any]] = []
    for name in sorted(evaluations, key=standing):
        own = evaluations[name]
        is_paired = own is not best and own.scores_key == best.scores_key
        gap = paired_difference(own.scores, best.scores) if is_paired else None
        results.append({"run": name, **own.result, "against_best": gap})
    print(json.dumps(results) if as_json else printable(comparison_table(results)), flush=True)
    if len({(each.scores_key, each.result["rows"]) for each in evaluations.values()}) > 1:
        display.warn("These runs differ in their rows or their scorer. To compare them, add data.path= and --score.")
    if any(each["against_best"] for each in results):
        display.info("\nRuns are compared with the best row by row. Where that interval holds 0, it may be chance.")
