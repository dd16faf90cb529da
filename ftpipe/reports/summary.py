"""Results as text for the terminal: a run's closing summary, and the tables of `ftpipe eval`."""

import os
import shlex
import shutil
import sys
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ftpipe.exporters.format import format_named, notes_on
from ftpipe.pipeline.atomic_files import from_cwd
from ftpipe.pipeline.progress import count, duration, figure
from ftpipe.runs.reproduction_check import verdict
from ftpipe.runs.run import REPORT
from ftpipe.runs.settings import Config
from ftpipe.training.objective import Objective
from ftpipe.training.objective_metrics import REWARD_PREFIX

Result = dict[str, Any]
_SIDES = "base", "tuned"
_SHOWN_CHARACTERS, _SHOWN_CONFUSIONS, _LONGEST_LABEL = 300, 5, 60


def summary(record: Any, config: Config, seconds: float, *, is_brief: bool = False) -> str:
    """Return a run's closing summary: duration, results, the model's location and suggested next commands."""
    if record["path"] is None:
        return f"Done in {duration(seconds)}. The results are on node 0."
    folder = from_cwd(Path(record["path"]))
    done, is_trained = f"Done in {duration(seconds)}.", "train" in record["stages"]
    judged = record.get("verdict", {}) if is_trained else {}
    if is_trained:
        done += f" {config.objective.build().metrics.summary(record)}"
    if is_brief:
        return " ".join(filter(None, [done, judged.get("text"), f"It is in {folder}."]))
    lines = [""]
    for sample in record["answers"] if is_trained else []:
        lines += [_labelled(label, sample[label]) for label in ("prompt", "before", "after")] + [""]
    lines += filter(None, [done, _scores(record) if is_trained else "", judged.get("text"), verdict(record)])
    if config.until != "export":
        return "\n".join([*lines, f"Stopped after {config.until}, in {folder}. Run it again without until= to go on."])
    models = [str(folder / format_named(name).path) for name in config.export.formats or []]
    lines += notes_on(record["exports"], config.export, folder, f"{_program()} export {shlex.quote(str(folder))}")
    where = f"The model is in {' and '.join(models)}, and the report in {folder / REPORT}."
    command = _program() + judged["command"].removeprefix("ftpipe")
    return "\n".join([*lines, f"{where} To {judged['advice']}:", f"  {command}"])


def _scores(record: Any) -> str:
    if not (scoring := record.get("scoring")):
        return ""
    is_share = scoring["is_share"]
    before, after = (figure(record["eval_score"][when], is_share=is_share) for when in ("before", "after"))
    ends = f"; 95% interval {interval(ends, is_share=is_share)}" if (ends := scoring["intervals"]["tuned"]) else ""
    what, rows = "Right answers" if is_share else "Score", count(scoring["scored_rows"], "held-out row")
    if total := scoring.get("sampled_from"):
        rows = f"{scoring['scored_rows']:,} of {count(total, 'held-out row')}"
    line = f"{what} {before} → {after} ({rows}, by {scoring['metric']}{ends})."
    if baseline := scoring.get("baseline"):
        line += f" The most common label, {_one_line(baseline['label'])}, would score {baseline['score']:.1%}."
    return line


def _program() -> str:
    """Return the command that starts this ftpipe: its name if that is on the PATH, and otherwise its path."""
    own = Path(sys.executable).with_name("ftpipe")
    if shutil.which("ftpipe") == str(own) or not own.exists():
        return "ftpipe"
    return shlex.quote(os.path.relpath(own) if own.is_relative_to(Path.cwd()) else str(own))


def _labelled(label: str, text: str) -> str:
    text = _one_line(text, _SHOWN_CHARACTERS)
    return textwrap.fill(text or "(nothing)", 110, initial_indent=f"{label:<8}", subsequent_indent=" " * 8)


def interval(ends: Sequence[float] | None, *, is_share: bool) -> str:
    return " to ".join(figure(each, is_share=is_share) for each in ends) if ends else "–"


def aligned(rows: Sequence[Sequence[str]], left: Sequence[int] = (0,)) -> str:
    """Format rows as a text table. The columns whose indices are in `left` are left-aligned, the others right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = (
        "  ".join(cell.ljust(widths[at]) if at in left else cell.rjust(widths[at]) for at, cell in enumerate(row))
        for row in rows
    )
    return "\n".join(line.rstrip() for line in lines)


def evaluation_table(result: Result, objective: Objective) -> str:
    """Return the table of an evaluation, with a column for the base model and one for the tuned model."""

    def line(label: str, name: str, style: str, note: str = "") -> list[str]:
        return [label, *(format(result[side][name], style) for side in _SIDES), note]

    rows = [["", *_SIDES, ""], *([line("loss", "loss", ".4f")] if "loss" in result["tuned"] else [])]
    if result["tuned"]["perplexity"] is not None:
        style = ",.2f" if max(result[side]["perplexity"] for side in _SIDES) < 1e5 else ".3g"
        rows.append(line("perplexity", "perplexity", style, objective.metrics.perplexity_note))
    measured = [each for each in objective.metrics.logged if each.name in result["tuned"]]
    rows += [line(each.label, each.name, ".1%" if each.is_share else ".4f") for each in measured]
    rewards = [name for name in result["tuned"] if name.startswith(REWARD_PREFIX) and name in result["base"]]
    rows += [line(name, name, ".4f") for name in rewards]
    if result["metric"]:
        is_share, note = result["is_share"], f"of {result['scored_rows']:,}, by {result['metric']}"
        rows.append(line("right answers" if is_share else "score", "score", ".1%" if is_share else ".4g", note))
        for end, word in enumerate(("from", "to")):
            ends = (result["intervals"][side] for side in _SIDES)
            cells = [figure(each[end], is_share=is_share) if each else "–" for each in ends]
            rows.append([f"  95% interval {word}", *cells, ""])
        if baseline := result.get("baseline"):
            always = f"always {_one_line(baseline['label'])}, the most common label"
            rows.append(["  baseline", *[f"{baseline['score']:.1%}"] * 2, always])
        rows += [[name, *(f"{each[side]:.1%}" for side in _SIDES), ""] for name, each in result["parts"].items()]
        if any(result["cut_off"].values()):
            rows.append(["cut off", *(f"{result['cut_off'][side]:,}" for side in _SIDES), "at --max-new-tokens"])
    # The margins keep short figures apart.
    table = aligned([[label, base.rjust(8), tuned.rjust(8), f" {note}"] for label, base, tuned, note in rows], (0, 3))
    return "\n".join([f"Step {result['step']:,} on {result['data']} ({count(result['rows'], 'row')})", table])


def label_table(result: Result) -> str:
    """Return the table of each label's precision, recall and F1, followed by the commonest confusions."""
    rows = [["label", "rows", "precision", "recall", "F1"]]
    for each in result["labels"]:
        shares = ["–" if each[name] is None else f"{each[name]:.1%}" for name in ("precision", "recall", "f1")]
        rows.append([_one_line(each["label"]), f"{each['rows']:,}", *shares])
    confusions = [
        f"  {_one_line(each['label'])} taken for {_one_line(each['taken_for'])}: {count(each['rows'], 'row')}"
        for each in result["confusions"][:_SHOWN_CONFUSIONS]
    ]
    return "\n".join([aligned(rows), "\nThe commonest confusions:", *confusions]) if confusions else aligned(rows)


def comparison_table(results: Sequence[Result], bases: Mapping[str, str], *, with_losses: bool) -> str:
    """Return a table of runs that had the same rows and scorer, with their base models in the last rows.

    `bases` has the digest of each run's base model. `with_losses` says whether their losses can be compared.
    """
    is_share = all(each.get("is_share") for each in results if each["metric"])
    main = "loss" if any("loss" in each["tuned"] for each in results) else "reward"
    rows = [["run", main, "score", "95% interval", "against the best", "95% interval"]]

    def line(name: str, result: Result, side: str) -> list[str]:
        cells = [name, f"{result[side][main]:.4f}" if main in result[side] else "–", "–", "–", "", ""]
        if result["metric"]:
            cells[2] = figure(result[side]["score"], is_share=is_share)
            cells[3] = interval(result["intervals"][side], is_share=is_share)
        if side == "tuned" and (gap := result.get("against_best")):
            cells[4:] = figure(gap["mean"], is_share=is_share), interval(gap["interval"], is_share=is_share)
        return cells

    rows += [line(each["run"], each, "tuned") for each in results]
    columns = [0, *([1] if with_losses else []), *(range(2, 6) if results[0]["metric"] else [])]
    notes = []
    for base in dict.fromkeys(bases[each["run"]] for each in results):
        own = [each for each in results if bases[each["run"]] == base]
        name = f"the base of {own[0]['run']}" if len(own) < len(results) else "the base"
        lines = [line(name, each, "base") for each in own]
        if len({tuple(each[at] for at in columns) for each in lines}) == 1:
            rows.append(lines[0])
        else:
            notes.append(f"These runs prompt or load {name} differently. For its figures, evaluate one run at a time.")
    first = results[0]
    scored_by = f", scored by {first['metric']}" if first["metric"] else ""
    table = aligned([[row[at] for at in columns] for row in rows])
    return "\n".join([f"On {first['data']} ({count(first['rows'], 'row')}){scored_by}", table, *notes])


def _one_line(text: str, limit: int = _LONGEST_LABEL) -> str:
    text = " ".join(text.split())
    return text if len(text) <= limit else f"{text[:limit]}…"
