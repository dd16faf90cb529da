"""run.json, a public format. Fields are only ever added, and each is absent until its stage has run."""

from typing import Any, Literal, TypedDict

from ftpipe.exporters.format import ExportRecord

Status = Literal["running", "done", "failed", "interrupted", "paused", "pruned"]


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


class RunRecord(TypedDict, total=False):
    format: int
    status: Status
    error: str
    command: str
    train_key: str
    stages: dict[str, StageRecord]
    seconds: float
    # The folder that the config's relative paths refer to.
    started_in: str
    # Those that trained it, also where a later command found that cached.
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
    # The first training row, for the report.
    sample: dict[str, Any]
    tokens: dict[str, Any]
    # The fingerprints of the `train` and the `evaluation` rows, of those that have images.
    rows_with_images: dict[str, str]
    tokens_fingerprint: str
    # The key of the tokenize stage that gave those tokens.
    tokens_key: str

    planned_steps: int
    resumed_from: int
    # Under sweep.halving: the step and the held-out figures of each pause.
    rounds: list[dict[str, Any]]
    # The totals, and what was observed of the model and the device.
    training: dict[str, Any]
    eval_loss: BeforeAndAfter
    eval_score: BeforeAndAfter
    # How that score was taken, with its intervals, its parts and the worst mistakes.
    scoring: dict[str, Any]
    # The answers that `choice` picks from.
    labels: list[str]
    # The objective's own held-out figures, before and after: of DPO, KTO and GRPO, and of distillation.
    eval_rewards: dict[str, dict[str, float]]
    eval_distillation: dict[str, dict[str, float]]
    teacher: ModelRecord
    # What the objective does with these rows, such as how it weighs them.
    objective_note: str
    answers: list[dict[str, Any]]
    # "matches" or "differs", for each thing that was compared with a shared run.
    reproduction: dict[str, str] | None

    exports: dict[str, ExportRecord]
    # The digest of each file that ftpipe has put into the folder, which tells its own from the user's edits.
    written: dict[str, str]
    # What `ftpipe eval` has added.
    evaluations: list[dict[str, Any]]
