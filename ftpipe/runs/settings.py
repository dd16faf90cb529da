"""The whole config: the settings of every section, and the top-level ones."""

from dataclasses import dataclass
from typing import Any, Literal

from ftpipe.backends.settings import EngineSettings
from ftpipe.data.settings import DataSettings
from ftpipe.exporters.settings import ExportSettings
from ftpipe.hardware.settings import DeviceSettings
from ftpipe.methods.settings import MethodSettings
from ftpipe.models.settings import ModelSettings
from ftpipe.objectives.settings import ObjectiveSettings
from ftpipe.pipeline.setting_declarations import CONTENT, RUNTIME, Condition, setting
from ftpipe.scorers.settings import EvalSettings
from ftpipe.training.settings import TrainSettings

EXPECTED_RESULT = Condition("an expected loss or reward", "without expect.eval_loss, train_loss or eval_reward")
SWEEP = Condition("a sweep", "on a single run. It is for sweeps (-m)", only_warns=True)


@dataclass(frozen=True)
class ExpectSettings:
    """The hashes and final result of an original run, against which a reproduction is checked."""

    data: list[str] | None = setting(None, "The fingerprint of each training source in the shared run.", RUNTIME)
    eval_data: list[str] | None = setting(None, "The fingerprint of each evaluation source in the shared run.", RUNTIME)
    model: str | None = setting(None, "The fingerprint of the shared run's model, if that was a local folder.", RUNTIME)
    tokens: str | None = setting(
        None, "The fingerprint of the shared run's tokens and labels, in training order.", RUNTIME
    )
    eval_loss: float | None = setting(None, "The shared run's held-out loss after training.", RUNTIME, at_least=0)
    train_loss: float | None = setting(
        None, "The shared run's last training loss, if it held no rows out.", RUNTIME, at_least=0
    )
    eval_reward: float | None = setting(None, "The shared run's held-out reward after training, for GRPO.", RUNTIME)
    band: float | None = setting(
        None,
        "How far the result may differ from the expected one. Unset, a loss may differ by 2% or by 0.01, whichever is "
        "more, and a reward by 10% or by 0.1.",
        RUNTIME,
        needs=[EXPECTED_RESULT],
        at_least=0,
    )


@dataclass(frozen=True)
class SweepSettings:
    halving: int | None = setting(
        None,
        "[Stop a sweep's worst trials early](sweeps.md#stopping-the-losers). With a value of N, the best 1 in N "
        "trials go on after each round.",
        RUNTIME,
        at_least=2,
        needs=[SWEEP],
    )


@dataclass(frozen=True)
class Config:
    model: ModelSettings
    method: MethodSettings
    device: DeviceSettings
    data: DataSettings
    objective: ObjectiveSettings
    engine: EngineSettings
    train: TrainSettings
    eval: EvalSettings
    export: ExportSettings
    expect: ExpectSettings
    sweep: SweepSettings
    seed: int = setting(
        0, "Seeds the row order, the adapter's initialization and dropout.", "bound", "train", at_least=0, below=2**63
    )
    output: str | None = setting(
        None,
        "The run folder. Unset: `runs/<recipe>-<hash>`, where the hash identifies the training.",
        RUNTIME,
        in_recipes=False,
    )
    cache: str | None = setting(
        None, "Where finished work is kept. Unset: `$FTPIPE_CACHE`, else `.ftpipe`.", RUNTIME, in_recipes=False
    )
    data_cache: str | None = setting(
        None, "A separate cache for the data stages, such as a RAM disk. Unset: `cache`.", RUNTIME, in_recipes=False
    )
    log_level: Literal["debug", "info", "warning", "error"] = setting(
        "info",
        "How much to print. `debug` adds the inputs of each cache key, and the libraries' own messages.",
        RUNTIME,
    )
    trackers: list[Literal["tensorboard", "mlflow", "wandb"]] | None = setting(
        None, "Also send the metrics to these. See [Report and trackers](report.md).", RUNTIME, in_recipes=False
    )
    until: Literal["prepare", "bound", "tokenize", "train", "export"] = setting(
        "export", "The last stage to run.", RUNTIME
    )
    vars: dict[str, Any] = setting({}, "Your own values, for `${vars.name}`.", CONTENT)

    @property
    def trains(self) -> bool:
        return self.until in ("train", "export")
