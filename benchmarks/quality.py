"""How good a model the plain command gives, against TRL's defaults and the best of a sweep over rate and epochs.

Each result is kept in benchmarks/results/quality, so the benchmark can be run in parts. Every process gets one thread,
and its time is CPU time, from launch to exit.
"""

import argparse
import json
import os
import resource
import shutil
import subprocess
import sys
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from benchmarks.measuring import GSM8K, RESULTS, ROOT, run_worker, write_rows
from benchmarks.quality_tasks import TASKS, Splits

# The sweep comes first, since all are judged with the tokenizer that it exports, whose template can write tool calls.
_CONTENDERS = ("sweep", "base", "plain", "trl")
Result = dict[str, Any]


def _cpu_seconds(work: Callable[[], object]) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    work()
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


class Contest:
    """One task's contenders. All get the same rows, and are judged on test rows that none of them saw."""

    def __init__(self, name: str, data: Path) -> None:
        self.name, self.task, self.data = name, TASKS[name], data
        self.folder = RESULTS / "quality" / name.replace(",", "").replace(" ", "-")

    @cached_property
    def splits(self) -> Splits:
        return self.task.rows(self.data)

    def result(self, contender: str) -> Result | None:
        path = self.folder / f"{contender}.json"
        return json.loads(path.read_text()) if path.exists() else None

    def measure(self, contender: str) -> None:
        scratch = self.folder / contender
        # With a cache from an earlier attempt, the time would be too short.
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir(parents=True)
        result = getattr(self, f"_{contender}")(scratch)
        (self.folder / f"{contender}.json").write_text(json.dumps(result))
        print(f"{self.name}, {contender}: {result['figure']:.4f}", file=sys.stderr, flush=True)

    def _base(self, _: Path) -> Result:
        return self._judge(self.task.model, None)

    def _plain(self, scratch: Path) -> Result:
        seconds = self._ftpipe(scratch, f"data.path={write_rows(scratch / 'rows.jsonl', self.splits[0])}")
        return self._judge_run(scratch / "run", seconds)

    def _sweep(self, scratch: Path) -> Result:
        """Try three rates for three epochs, and take the rate and the epoch that do best on a tenth of the rows."""
        rows, held_out = self.splits[0], len(self.splits[0]) // 10
        seconds = self._ftpipe(
            scratch,
            "-m",
            f"data.path={write_rows(scratch / 'rows.jsonl', rows[held_out:])}",
            f"data.eval_path={write_rows(scratch / 'held_out.jsonl', rows[:held_out])}",
            f"train.lr={','.join(map(str, self.task.rates))}",
            *("train.epochs=3", "train.batch_size=8", "train.eval_every=epoch", "train.result=best"),
            *(["eval.select_by=score"] if self.task.figure == "exact" else ["eval.score=none"]),
        )
        exported, of_the_weights = scratch / "run" / "best" / "adapter", shutil.ignore_patterns("adapter_*")
        shutil.copytree(exported, self.folder / "tokenizer", ignore=of_the_weights, dirs_exist_ok=True)
        if not self.result("base"):
            self.measure("base")
        return self._judge_run(scratch / "run" / "best", seconds)

    def _trl(self, scratch: Path) -> Result:
        seconds = _cpu_seconds(lambda: self._worker(rows=self.splits[0], output=str(scratch)))
        result = {**self._judge(str(scratch), self.result("base")), "seconds": seconds}
        shutil.rmtree(scratch)
        return result

    def _ftpipe(self, scratch: Path, *arguments: str) -> float:
        task = self.task
        settings = [f"model.name={task.model}", f"objective={task.objective}", *task.settings]
        places = ["device=cpu", f"cache={scratch / 'cache'}", f"output={scratch / 'run'}"]
        command = [sys.executable, "-m", "ftpipe", *arguments, *settings, *places]
        with (scratch / "log").open("w") as log:
            return _cpu_seconds(lambda: subprocess.run(command, cwd=ROOT, stdout=log, stderr=log, check=True))

    def _judge_run(self, run: Path, seconds: float) -> Result:
        record = json.loads((run / "run.json").read_text())
        chosen = {"lr": record["identity"]["settings"]["train.lr"], "training": record["training"]}
        printed = {name: record.get(name) for name in ("eval_score", "eval_loss", "verdict")}
        return {**self._judge(str(run / "adapter"), self.result("base")), **chosen, **printed, "seconds": seconds}

    def _judge(self, weights: str, base: Result | None) -> Result:
        return self._worker(rows=self.splits[1], weights=weights, base=base)

    def _worker(self, **job: Any) -> Result:
        job |= {"task": self.name, "tokenizer": str(self.folder / "tokenizer")}
        result = run_worker("benchmarks.quality_worker", job)
        if "failed" in result:
            sys.exit(result["failed"])
        return result

    def table_row(self) -> str:
        results = {contender: self.result(contender) for contender in _CONTENDERS}
        form = ".1%" if self.task.is_scored else ".3f"
        cells = [self.name + ("" if self.task.derives_rules else " ✓"), f"{len(self.splits[0]):,}", self.task.figure]
        cells += [
            f"{each['figure']:{form}}" if (each := results[name]) else "" for name in ("base", "trl", "sweep", "plain")
        ]
        base, sweep, plain = results["base"], results["sweep"], results["plain"]
        if not (base and sweep and plain) or sweep["figure"] == base["figure"]:
            return f"| {' | '.join(cells)} | | |"
        gain = (plain["figure"] - base["figure"]) / (sweep["figure"] - base["figure"])
        return f"| {' | '.join(cells)} | {gain:.0%} | {plain['seconds'] / sweep['seconds']:.0%} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=GSM8K, help="the folder with the files that the tasks read")
    parser.add_argument("--tasks", nargs="+", choices=list(TASKS), default=list(TASKS))
    parser.add_argument(
        "--contenders", nargs="*", choices=_CONTENDERS, default=_CONTENDERS, help="none: only the table"
    )
    parser.add_argument("--again", action="store_true", help="measure these contenders even if they have a result")
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    contests = [Contest(name, options.data) for name in options.tasks]
    for contest in contests:
        for contender in _CONTENDERS:
            is_asked = contender in options.contenders and (contender != "trl" or contest.task.fits_trl)
            is_needed = is_asked or (contender == "sweep" and bool(options.contenders))
            if (is_asked and options.again) or (is_needed and not contest.result(contender)):
                contest.measure(contender)
    print("| Task | Rows | Figure | Base | TRL | Sweep | Plain | Of the sweep's gain | Of its time |")
    print("|---|---|---|---|---|---|---|---|---|")
    print("\n".join(contest.table_row() for contest in contests))


if __name__ == "__main__":
    main()
