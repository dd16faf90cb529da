"""Finds the rows whose labels a trained classifier doubts most, and lists them in the run folder.

A model learns a wrong label late, and may know it by heart in the end. So the suspects are picked by the losses that
the training steps computed anyway, and the final model is asked only about those.
"""

import csv
import io
import math
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ftpipe.data.class_labels import label_of
from ftpipe.data.row_checks import prompt_text
from ftpipe.data.rows.label_spellings import as_learned
from ftpipe.data.rows.records import parse_record
from ftpipe.data.sequences import Prompt, TokenSequence
from ftpipe.data.sources.data_paths import Feed
from ftpipe.data.sources.readers import escape_formula
from ftpipe.data.tokens.shards import ShardRows
from ftpipe.inference.evaluation import Evaluation
from ftpipe.inference.loaded_model import LoadedModel
from ftpipe.objectives.sft import Sft, SftByRow
from ftpipe.pipeline.cache_store import Entry
from ftpipe.pipeline.digests import digest_of
from ftpipe.pipeline.errors import FtpipeError, first_line
from ftpipe.pipeline.progress import count
from ftpipe.runs.context import Context, DataRequest
from ftpipe.runs.folder_writer import RunWriter
from ftpipe.runs.run import Run
from ftpipe.stages.bound import Bounded
from ftpipe.stages.tokenize import Tokenized
from ftpipe.training.checkpoints import read_state
from ftpipe.training.generation_options import Sampling
from ftpipe.training.objective import Objective
from ftpipe.training.schedule import Batches

Losses = NDArray[np.float64]

VERSION = 1
FILE = "doubted_labels.csv"
# A row's loss is compared with the median of about this many rows that were read around the same time.
_NEIGHBOURS = 32
# A suspect's label got less than half of the probability that is usual.
_LEAST_EXCESS = math.log(2)
# Suspects are limited to a share of all rows, and to a share of the rows read, since each costs almost as much.
_SHARE_OF_ROWS, _SHARE_OF_READINGS, _FEWEST_SUSPECTS, _MOST_SUSPECTS = 0.1, 0.04, 5, 1000
# Finding a second choice scores every label. This many labels may be scored for each row that training read.
_LABELS_PER_READING = 0.15
_SHARE_IN_REPORT, _MOST_IN_REPORT = 0.05, 50


class _Suspect(NamedTuple):
    sequence: TokenSequence
    feed: Feed
    position: int
    # By how much its loss in training was above the usual. None for a held-out row.
    excess: float | None

    @property
    def prompt(self) -> Prompt:
        return self.sequence.split_last_answer()[0]


@dataclass
class _DoubtedRow:
    """A line of the CSV file, and an item of run.json's `doubted_labels.rows`."""

    place: str
    text: str
    label: str
    # The final model's answer or, where it has learned the row's label, its second choice if that was looked for.
    preferred: str = ""
    # In nats: the row's excess loss in training, plus its label's loss under the final model.
    doubt: float = 0.0
    is_learned: bool = False
    is_held_out: bool = False


def objective_for_steps(context: Context, folder: Run) -> Objective:
    """Return the run's objective, in a form that gives each row's loss if the run trains a classifier."""
    objective = context.config.objective.build()
    # A loss on the prompt's tokens would drown that of the label.
    is_classifier = bool(folder.record.get("labels")) and context.config.data.train_on != "all"
    return SftByRow() if is_classifier and objective == Sft() else objective


def excess_losses(rows_read: NDArray[np.int64], losses: Losses, size: int) -> tuple[Losses, float]:
    """Return how far each of `size` rows' losses lay above those of its neighbours, and the last usual loss.

    `losses[i]` belongs to the row `rows_read[i]`. A row without a finite loss gets 0.
    """
    rows_read, losses = rows_read[np.isfinite(losses)], losses[np.isfinite(losses)]
    if not len(losses):
        return np.zeros(size), math.inf
    stretches = np.array_split(losses, max(len(losses) // _NEIGHBOURS, 1))
    usual = np.concatenate([np.full(len(each), np.median(each)) for each in stretches])
    # A reading counts as much as the model then knew: by the probability that it gave a usual row's label.
    weights = np.exp(-usual)
    sums, totals = (np.bincount(rows_read, each, size) for each in (weights * (losses - usual), weights))
    # The floor keeps a row that was read only before the model knew anything from becoming a suspect.
    return sums / np.maximum(totals, weights.max() / 2 or 1), float(usual[-1])


@dataclass(frozen=True)
class DoubtedLabels:
    """Asks the trained model `tuned` about the rows that it found hardest."""

    context: Context
    tuned: LoadedModel
    bounded: Bounded
    tokenized: Tokenized
    batches: Batches

    def record(self, folder: RunWriter, training: Entry, after: Evaluation) -> None:
        """Write the doubted rows into run.json and a CSV file, if the run has trained a classifier."""
        if not (labels := folder.record.get("labels")):
            return
        # The rows' places name files.
        request = self.context.data
        files = digest_of([source.files for source in request.sources + request.eval_sources])
        inputs = {"training": training.key, "held out": self.tokenized.evaluation_key, "files": files}
        question = ["doubted labels", VERSION, self.tuned.task("doubts", {"labels": labels}, inputs).key]
        checkpoint = training.folder / training.result["checkpoint"]
        try:
            found = self.context.store.memoize(question, lambda: self._find(labels, checkpoint, after))
        except FtpipeError as error:
            self.context.reporter.warn(f"Could not look for wrong labels: {first_line(error)}")
            return
        if not found:
            return
        rows = found["rows"]
        shown = min(max(round(found["of"] * _SHARE_IN_REPORT), _FEWEST_SUSPECTS), _MOST_IN_REPORT)
        folder.publish_text(_as_csv(rows), FILE)
        folder.update(doubted_labels={"count": len(rows), "of": found["of"], "file": FILE, "rows": rows[:shown]})
        self.context.store.put(_latest_run(request), {"path": str(folder.path.absolute())})
        if rows:
            self.context.reporter.info(f"  {FILE} lists the {count(len(rows), 'row')} whose labels it doubts most")

    def _find(self, labels: list[str], checkpoint: Path, after: Evaluation) -> dict[str, Any]:
        """Return the doubted `rows`, and `of` how many. Return {} if the training tells nothing about them."""
        state, train, held_out = read_state(checkpoint), self.tokenized.train, self.tokenized.evaluation
        if state.row_losses is None:
            return {}
        read = self.batches.indices_between(0, state.rows_read)
        excess, usual = excess_losses(read, np.array(state.row_losses, np.float64), len(train))
        if usual > math.log(len(labels)):
            # A model that does worse than guessing doubts everything.
            return {}
        rows_seen = len(np.unique(read))
        share = min(_SHARE_OF_ROWS, _SHARE_OF_READINGS * len(read) / rows_seen, _MOST_SUSPECTS / rows_seen)
        suspects = [
            _Suspect(train.row(at)[-1], self.bounded.train, position, float(excess[at]))
            for at, position in _highest(excess, share * rows_seen, train)
        ]
        if held_out and (feed := self.bounded.evaluation):
            losses = _summed_losses(after, held_out)
            chosen = _highest(losses - np.median(losses), min(share * len(losses), _MOST_SUSPECTS), held_out)
            suspects += [_Suspect(held_out.row(at)[-1], feed, position, None) for at, position in chosen]
        rows = self._examine(suspects, labels, most_rescored=int(_LABELS_PER_READING * len(read) / len(labels)))
        return {"rows": rows, "of": rows_seen + len(held_out or ())}

    def _examine(self, suspects: list[_Suspect], labels: list[str], most_rescored: int) -> list[dict[str, Any]]:
        """Describe each suspect with the label that the final model prefers, the most doubted first."""
        model, choices = self.tuned, self.tuned.spec.prompt_format.label_tokens(labels)
        longest, room = max(map(len, choices)), self.context.model.context_length or math.inf
        suspects = [each for each in suspects if len(each.sequence) + longest <= room]
        picks = model.generate([each.prompt for each in suspects], Sampling(longest, choices=choices))
        rows = [self._read(each, labels) for each in suspects]
        for row, pick in zip(rows, picks, strict=True):
            if (picked := labels[choices.index(tuple(pick.tokens))]) == row.label:
                row.is_learned = True
                row.doubt -= sum(pick.log_probs)
            else:
                row.preferred = picked

        disputed = [at for at, row in enumerate(rows) if not row.is_learned]
        predictions = model.log_probs([suspects[at].sequence for at in disputed])
        for number, at in enumerate(disputed):
            label_tokens = len(suspects[at].sequence.split_last_answer()[1])
            rows[at].doubt -= float(predictions[number].log_probs[-label_tokens:].sum())

        # A held-out row that the model gets right is no suspect.
        order = [at for at, row in enumerate(rows) if not (row.is_learned and row.is_held_out)]
        order.sort(key=lambda at: -rows[at].doubt)
        learned = [at for at in order if rows[at].is_learned][:most_rescored]
        table = model.label_log_probs([suspects[at].prompt for at in learned], choices)
        for at, log_probs in zip(learned, table, strict=True):
            ranked = (labels[number] for number in np.argsort(-log_probs))
            rows[at].preferred = next(each for each in ranked if each != rows[at].label)
        # A mixture by weight repeats rows.
        by_place = {rows[at].place: rows[at] for at in order}
        return [asdict(row) | {"doubt": round(row.doubt, 2)} for row in by_place.values()]

    def _read(self, suspect: _Suspect, labels: list[str]) -> _DoubtedRow:
        (row,) = suspect.feed.read(suspect.position, suspect.position + 1)
        label = label_of(row.shape.read(parse_record(row.payload)))
        if self.context.config.data.merge_labels:
            # Separate evaluation data is read as it is written.
            (label,) = as_learned([label], labels)
        place = suspect.feed.place(suspect.position)
        return _DoubtedRow(place, prompt_text(row), label, doubt=suspect.excess or 0.0, is_held_out=not suspect.excess)


def _highest(excess: Losses, most: float, rows: ShardRows) -> list[tuple[int, int]]:
    """Return the index of each row with one of the highest excess losses, and the position of its data row."""
    highest = np.argsort(-excess, kind="stable")[: max(round(most), _FEWEST_SUSPECTS)]
    chosen = highest[excess[highest] > _LEAST_EXCESS]
    return list(zip(chosen.tolist(), rows.source_positions()[chosen].tolist(), strict=True))


def _summed_losses(evaluation: Evaluation, rows: ShardRows) -> Losses:
    """Return each held-out row's loss, summed over its label's tokens like those of the training rows."""
    tokens = sum(each.labelled_tokens for at in range(len(rows)) for each in rows.row(at))
    return np.array(evaluation.by_row["loss"], np.float64) * tokens / len(rows)


def _as_csv(rows: list[dict[str, Any]]) -> str:
    columns = [each.name for each in fields(_DoubtedRow)]
    text = io.StringIO()
    # Without a byte-order mark, Excel misreads UTF-8.
    text.write("\ufeff")
    csv.writer(text).writerows([columns, *([escape_formula(str(row[name])) for name in columns] for row in rows)])
    # A file's name may hold bytes that are not Unicode.
    return text.getvalue().encode(errors="replace").decode()


def _latest_run(request: DataRequest) -> list[Any]:
    return ["latest run with doubted labels", request.fingerprints]


def latest_run_on(request: DataRequest) -> Run | None:
    """Return the run that last listed doubted labels of this very data, if its folder still holds it."""
    if not (known := request.store.get(_latest_run(request))):
        return None
    run = Run(Path(known["path"]))
    return run if "doubted_labels" in run.record and run.record["data_fingerprint"] == request.fingerprints else None
