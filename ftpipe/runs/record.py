"""The schema of run.json."""

from typing import Any, Literal, TypedDict

from ftpipe.data.row_checks import DataCheck
from ftpipe.exporters.format import ExportRecord
from ftpipe.training.objective_metrics import ByRow

Status = Literal["running", "done", "failed", "interrupted", "paused", "pruned"]
Outcome = Literal["better", "no clear gain", "worse", "unknown"]
Trend = Literal["improving", "flat", "overfitted", "unstable"]
# The content of ROW_FIGURES: the held-out rows' figures from "before" and "after" training.
RowFigures = dict[str, ByRow]


class ModelRecord(TypedDict):
    name: str
    # The Hub commit; None for a local folder or a run.
    revision: str | None
    digest: str


class StageRecord(TypedDict):
    status: str
    key: str
    seconds: float
    reason: str | None


class BeforeAndAfter(TypedDict):
    before: float | None
    after: float | None


class Verdict(TypedDict):
    """How a run compares with the model that it started from, and what to try next."""

    outcome: Outcome
    # How the held-out loss or reward moved towards the end. None without evaluations along the way.
    trend: Trend | None
    # Both in plain words.
    text: str
    # What `command` is for, as the words that follow "To". It is run in the folder `started_in`.
    advice: str
    command: str


class SplitRecord(TypedDict):
    """How a run's evaluation rows were kept apart from what was trained on."""

    # The cache key of the choice of rows. None where none were to be held out.
    key: str | None
    held_out: int
    # The most rows that are evaluated, where the run's length decides that.
    eval_limit: int | None
    # How many evaluation rows have a twin that this run, or one before it, trained on.
    overlap: int
    # The earlier runs whose training rows are not known.
    unknown: list[str]


class Identity(TypedDict):
    """The settings and input hashes that are used to detect whether a new command repeats this run."""

    settings: dict[str, Any]
    given: list[str]
    inputs: dict[str, Any]
    tokens: dict[str, str]


class ChosenSetting(TypedDict):
    value: Any
    reason: str


class KnownAnswer(TypedDict):
    """A held-out question and the exported step's answer, by which a server is checked."""

    # The text of the prompt's last message, and a digest of the whole prompt's tokens.
    question: str
    prompt: str
    # The answer, or as much of it as is known.
    answer: str
    # The start of the answer that rounding is unlikely to change, as `ReplyFormat.letters` gives it.
    sure: str


class RunRecord(TypedDict, total=False):
    """The schema of run.json. It is public, so fields may be added but never removed.

    Each field is absent until its stage has run.
    """

    format: int
    status: Status
    error: str
    command: str
    train_key: str
    identity: Identity
    # The settings that the user left to a rule, by key.
    chosen: dict[str, ChosenSetting]
    stages: dict[str, StageRecord]
    seconds: float
    # The folder that the config's relative paths refer to.
    started_in: str
    # The package versions that trained it, also if a later command found the training cached.
    versions: dict[str, str | None]
    device: str
    precision: str
    model: ModelRecord
    # The runs that this one continues or starts from, oldest first.
    lineage: list[dict[str, Any]]

    data_fingerprint: list[str]
    eval_data_fingerprint: list[str]
    # The Hub commit of each source; None for a local one.
    data_commits: dict[str, str | None]
    max_length: int
    # Counts of rows and tokens, and of what was dropped.
    data: dict[str, Any]
    split: SplitRecord
    data_check: DataCheck
    # Of a classifier: the `count` of doubted rows, `of` how many, the first `rows`, and the `file` that has them all.
    doubted_labels: dict[str, Any]
    # The first training row, for the report.
    sample: dict[str, Any]
    tokens: dict[str, Any]
    # The fingerprints of the `train` rows and of the `evaluation` rows, each only if they have images.
    rows_with_images: dict[str, str]
    tokens_fingerprint: str
    # The key of the tokenize stage that gave those tokens.
    tokens_key: str

    planned_steps: int
    resumed_from: int
    # Under sweep.halving: the step and the held-out figures of each pause, and a digest of their rows and scorer.
    rounds: list[dict[str, Any]]
    rounds_measured_with: str
    # The totals, and what was observed of the model and the device.
    training: dict[str, Any]
    verdict: Verdict
    # The step whose weights "before" describes: 0, or one of the run that this one continues.
    before_step: int
    eval_loss: BeforeAndAfter
    eval_score: BeforeAndAfter
    # How that score was taken, with its intervals, parts and worst mistakes, and a classifier's `baseline` and
    # `calibration`.
    scoring: dict[str, Any]
    # A classifier's labels, which `choice` and `predict` pick from, and the one that most training rows have.
    labels: list[str]
    commonest_label: str | None
    # The columns of a file that was taken for texts and their labels, without data.columns.
    assumed_columns: dict[str, str]
    # The objective's own held-out figures, before and after: of DPO, KTO and GRPO, and of distillation.
    eval_rewards: dict[str, dict[str, float]]
    eval_distillation: dict[str, dict[str, float]]
    teacher: ModelRecord
    # What the objective does with these rows, such as how it weighs them.
    objective_note: str
    answers: list[dict[str, Any]]
    known_answers: list[KnownAnswer]
    # "matches" or "differs", for each thing that was compared with a shared run.
    reproduction: dict[str, str] | None

    exports: dict[str, ExportRecord]
    # The digest of each file that ftpipe has put into the folder, which tells its own from the user's edits.
    written: dict[str, str]
    # What `ftpipe eval` has added.
    evaluations: list[dict[str, Any]]
