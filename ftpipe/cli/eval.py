"""Set the base and the tuned model side by side: held-out loss, perplexity, and the share of right answers."""

import json
import re
from typing import Any

from ftpipe.cli.arguments import positive, run_parser
from ftpipe.commands.eval import compare
from ftpipe.commands.reopen import key_of, using
from ftpipe.pipeline.errors import InputError
from ftpipe.pipeline.reporting import count
from ftpipe.reports.console import printable
from ftpipe.scorers.answers import Scorer
from ftpipe.training.objective import Objective


def main(arguments: list[str]) -> int:
    parser = run_parser("eval", __doc__, "data.path=test.jsonl data.eval_rows=100")
    how = parser.add_mutually_exclusive_group()
    how.add_argument(
        "--score", choices=["auto", "exact", "json", "none"], default="auto", help="how answers are scored"
    )
    how.add_argument("--regex", metavar="PATTERN", help="score by this pattern's group, in its last match")
    parser.add_argument("--max-new-tokens", type=positive, metavar="N", help="the longest answer (by the data's own)")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    options = parser.parse_intermixed_args(arguments)
    metric = Scorer(options.score) if options.score in ("exact", "json") else options.score
    if options.regex is not None:
        metric = Scorer("regex", _checked(options.regex))
    if options.max_new_tokens and metric == "none":
        raise InputError("--max-new-tokens has no effect with --score none, which writes no answers. Remove it.")
    typed = {key_of(line) for line in options.overrides}
    on_other_data = bool(typed & {"data", "data.path"})
    if not on_other_data and (idle := sorted(key for key in typed if key.startswith("data."))):
        raise InputError(f"{idle[0]} would change the run's own held-out rows. Use it with data.path=OTHER_ROWS.")
    if idle := sorted(typed & {"data.eval_path", "data.eval_split"}):
        raise InputError(f"{idle[0]} has no effect here. The rows to evaluate on are data.path and data.split.")
    # The run's own count belongs to its own data.
    fresh = ["data.eval_rows=null"] if on_other_data and "data.eval_rows" not in typed else []
    with using(options.run, [*fresh, *options.overrides], ["data", "data_cache", "objective"]) as run:
        result = compare(run, typed, on_other_data=on_other_data, metric=metric, limit=options.max_new_tokens)
        print(json.dumps(result) if options.json else printable(_table(result, run.context.config.objective.build())))
        if result["metric"]:
            run.context.reporter.info(f"\nEvery answer is in {run.folder.path / result['answers']}.")
    return 0


def _checked(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise InputError(f"--regex {pattern} is no regular expression: {error}.") from None
    return pattern


def _table(result: dict[str, Any], objective: Objective) -> str:
    def line(label: str, figure: str, style: str) -> str:
        return f"{label:<14}" + "".join(f" {result[side][figure]:>9{style}}" for side in ("base", "tuned"))

    lines = [
        f"Step {result['step']:,} on {result['data']} ({count(result['rows'], 'row')})",
        f"{'base':>24}{'tuned':>10}",
    ]
    lines.append(line("loss", "loss", ".4f"))
    if result["tuned"]["perplexity"] is not None:
        lines.append(f"{line('perplexity', 'perplexity', ',.2f')}   {objective.perplexity_note}".rstrip())
    measured = [each for each in objective.step_metrics if each.name in result["tuned"]]
    lines += [line(each.label, each.name, ".1%" if each.is_share else ".4f") for each in measured]
    if result["metric"]:
        lines.append(f"{line('right answers', 'score', '.1%')}   of {result['scored_rows']:,}, by {result['metric']}")
    return "\n".join(lines)
