from dataclasses import dataclass, replace
from typing import Any, Literal

from ftpipe.data.settings import EVAL_ROWS, EVALUATION
from ftpipe.pipeline.errors import InputError
from ftpipe.pipeline.setting_declarations import CONTENT, RUNTIME, Condition, setting
from ftpipe.pipeline.unused_settings import not_with, only_with

WARMUP_RATIO = 0.05
ROUTER_LOSS = Condition(
    "a model with a load-balancing loss",
    "on model.name={model}, for which transformers defines no load-balancing loss. It has no routers, or balances them "
    "in another way",
    except_values=("model",),
)
STEERING = Condition(
    "early stopping or `train.result=best`", "where the last step is the result", "add train.result=best"
)
_IN_FP16 = [only_with("device.precision", "fp16")]
_DYNAMIC_SCALE = [*_IN_FP16, only_with("train.loss_scale", "dynamic")]


@dataclass(frozen=True)
class TrainSettings:
    max_steps: int | None = setting(
        None, "Optimizer steps to train for.", "bound", "train", at_least=1, excludes="train.epochs"
    )
    epochs: float | None = setting(
        None,
        "The number of passes over the data. If `train.max_steps` is unset too, the length is [chosen from the "
        "data](training.md#chosen-settings).",
        "train",
        above=0,
        excludes="train.max_steps",
    )
    continue_from: str | None = setting(
        None,
        "A run whose training this one [continues](continuing.md). `ftpipe continue` sets it.",
        CONTENT,
        excludes="train.continue_recipe",
    )
    continue_recipe: str | dict[str, Any] | None = setting(
        None,
        "A recipe that is run first, and then continued. `ftpipe share` sets it.",
        CONTENT,
        excludes="train.continue_from",
    )
    batch_size: int = setting(
        8,
        "Rows in one optimizer step. If the length is unset too, small data gets a smaller batch.",
        "bound",
        "train",
        at_least=1,
        at_most=65_536,
        excludes="train.batch_tokens",
    )
    batch_tokens: int | None = setting(
        None,
        "Sets `train.batch_size` to the number of rows that hold about this many tokens, judging by a sample of them.",
        CONTENT,
        at_least=1,
        at_most=100_000_000,
        excludes="train.batch_size",
    )
    shuffle: bool = setting(True, "Shuffle the rows, anew in each epoch.", "bound", "train")
    length_groups: int | None = setting(
        None,
        "Sort the rows by length into this many groups, then shuffle the groups and the rows within each. All rows "
        "are tokenized for this.",
        "bound",
        "train",
        at_least=2,
        needs=[only_with("train.shuffle", True), only_with("data.streaming", False)],
    )
    optimizer: Literal["adamw", "adamw_8bit", "paged_adamw", "paged_adamw_8bit"] = setting(
        "adamw",
        "The 8-bit optimizers' state takes a quarter of the memory. The paged ones move their state to main memory "
        "when a CUDA GPU is full.",
        "train",
    )
    lr: float | None = setting(
        None,
        "The peak learning rate. Unset, it is [chosen](training.md#chosen-settings) from the model, the method, the "
        "objective and the number of steps.",
        "train",
        above=0,
    )
    schedule: Literal["cosine", "linear", "constant", "wsd"] = setting(
        "cosine",
        "How the learning rate decays after warm-up. `wsd` holds it constant, then decays it linearly.",
        "train",
    )
    min_lr: float = setting(
        0.0,
        "The learning rate at the end of the decay.",
        "train",
        at_least=0,
        needs=[only_with("train.schedule", "cosine", "linear", "wsd")],
    )
    decay_ratio: float = setting(
        0.2,
        "The share of steps over which `wsd` decays.",
        "train",
        above=0,
        below=1,
        needs=[only_with("train.schedule", "wsd")],
    )
    warmup_steps: int | None = setting(
        None,
        "The number of steps over which the learning rate rises to its peak.",
        "train",
        at_least=0,
        excludes="train.warmup_ratio",
    )
    warmup_ratio: float | None = setting(
        None,
        f"The warm-up as a share of all steps. If `train.warmup_steps` is unset too, it is {WARMUP_RATIO}, or 0 with "
        "the `constant` schedule.",
        "train",
        at_least=0,
        below=1,
        excludes="train.warmup_steps",
    )
    max_warmup_steps: int | None = setting(
        None,
        "The most steps that `train.warmup_ratio` may come to.",
        "train",
        at_least=1,
        needs=[only_with("train.warmup_steps", None)],
    )
    warmup_rule: Literal["ftpipe", "transformers", "axolotl"] = setting(
        "ftpipe",
        "With `transformers`, the warm-up starts at a rate of 0, and so is one step behind. `axolotl` also rounds "
        "`train.warmup_ratio` down, and makes one step two.",
        "train",
        neutral="ftpipe",
    )
    weight_decay: float = setting(0.0, "AdamW's weight decay. It applies to matrices only.", "train", at_least=0)
    adam_beta1: float = setting(
        0.9, "AdamW's decay rate for the running mean of the gradient.", "train", at_least=0, below=1, neutral=0.9
    )
    adam_beta2: float = setting(
        0.999,
        "AdamW's decay rate for the running mean of the squared gradient.",
        "train",
        at_least=0,
        below=1,
        neutral=0.999,
    )
    adam_epsilon: float = setting(
        1e-8, "The constant that AdamW adds to its update's denominator.", "train", above=0, neutral=1e-8
    )
    max_grad_norm: float = setting(1.0, "Clip the gradient to this norm; 0 for no clipping.", "train", at_least=0)
    router_loss: float | Literal["model"] = setting(
        0.0,
        "The weight of a mixture of experts' load-balancing loss, such as 0.001. `model` takes the weight in the "
        "model's config, if it has one.",
        "train",
        at_least=0,
        needs=[ROUTER_LOSS],
        neutral=0.0,
    )
    loss_scale: float | Literal["dynamic"] = setting(
        "dynamic",
        "The factor that the loss is multiplied by, so that fp16 gradients do not underflow. A number keeps it fixed.",
        "train",
        above=0,
        needs=_IN_FP16,
    )
    loss_scale_start: float = setting(
        65536.0, "The dynamic loss scale's first value.", "train", above=0, needs=_DYNAMIC_SCALE
    )
    loss_scale_window: int = setting(
        2000,
        "The number of steps without overflow after which the loss scale rises.",
        "train",
        at_least=1,
        needs=_DYNAMIC_SCALE,
    )
    loss_scale_factor: float = setting(
        2.0,
        "The factor by which the loss scale rises, and by which it falls after an overflow.",
        "train",
        above=1,
        needs=_DYNAMIC_SCALE,
    )
    loss_scale_min: float = setting(1.0, "The lowest loss scale.", "train", above=0, needs=_DYNAMIC_SCALE)
    loss_scale_max: float = setting(2.0**31, "The highest loss scale.", "train", above=0, needs=_DYNAMIC_SCALE)
    max_skipped_steps: int = setting(
        25, "How many consecutive steps may overflow before the run stops.", RUNTIME, at_least=1, needs=_IN_FP16
    )
    log_every: int = setting(10, "Steps between progress lines in a log.", RUNTIME, at_least=1)
    eval_every: int | float | Literal["epoch"] | None = setting(
        None,
        "The number of steps between evaluations. A number below 1 is a share of an epoch. Unset, it is chosen if "
        "evaluations decide when to stop or what to export. Otherwise they come only before and after training.",
        RUNTIME,
        above=0,
        needs=[EVALUATION, EVAL_ROWS],
    )
    eval_subset: int | None = setting(
        None,
        "Keeps evaluations during training quick: they read at most this many held-out rows, and score answers only "
        "for `eval.select_by=score`. Unset, it is chosen wherever `train.eval_every` is.",
        "train",
        at_least=1,
        needs=[not_with("train.eval_every", None, fix="add that"), EVALUATION],
    )
    early_stopping: int | None = setting(
        None,
        "Stop after this many consecutive evaluations without a better held-out loss or score. Unset, it is chosen if "
        "the length is. Set it to null to turn that off.",
        "train",
        at_least=1,
        needs=[EVALUATION, EVAL_ROWS],
    )
    early_stopping_delta: float | None = setting(
        None,
        "By how much a loss or score must improve to count as better.",
        "train",
        at_least=0,
        needs=[not_with("train.early_stopping", None, fix="add that")],
    )
    result: Literal["last", "best"] | None = setting(
        None,
        "Which checkpoint is exported. Unset: `best` with early stopping, or if the length is chosen and rows are held "
        "out. Otherwise `last`.",
        "train",
        needs=[replace(each, for_values=("best",)) for each in (EVALUATION, EVAL_ROWS)],
    )
    best_tolerance: float | None = setting(
        None,
        "A later step counts as the best if it gives back at most this share of the gain since the first evaluation, "
        "or if the held-out rows cannot tell the two apart. Unset, it is chosen if the length and the stopping are.",
        "train",
        above=0,
        below=1,
        needs=[EVALUATION, STEERING],
    )
    show_answers: int = setting(
        0,
        "How many held-out prompts to answer and show, before and after training.",
        RUNTIME,
        at_least=0,
        needs=[EVALUATION, EVAL_ROWS],
    )
    save_every: int | float | Literal["epoch"] | None = setting(
        None, "The number of steps between checkpoints. A number below 1 is a share of an epoch.", RUNTIME, above=0
    )
    save_minutes: float = setting(
        5.0,
        "Minutes between checkpoints. The default is raised if saving would take over 5% of the run's time.",
        RUNTIME,
        above=0,
    )
    keep_checkpoints: int = setting(2, "Checkpoints kept in the cache.", RUNTIME, at_least=1)
    keep_final_checkpoint: bool = setting(
        True, "Copy the last checkpoint, with its optimizer state, into the run folder.", RUNTIME
    )

    @property
    def betas(self) -> tuple[float, float]:
        return self.adam_beta1, self.adam_beta2

    @property
    def has_length(self) -> bool:
        return self.max_steps is not None or self.epochs is not None

    def check_rates(self) -> None:
        if self.lr is not None and self.min_lr > self.lr:
            raise InputError(f"train.min_lr={self.min_lr} is above train.lr={self.lr}. Lower it.")

    @property
    def is_steered_by_evaluation(self) -> bool:
        return self.early_stopping is not None or self.result == "best"
