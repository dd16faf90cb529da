"""Continuing training from an earlier run's checkpoint, and recording which runs a run descends from."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ftpipe.data.probe_rows import probe_of
from ftpipe.data.prompt_format import PromptFormat
from ftpipe.data.tokens.shards import ShardRows
from ftpipe.models.image_processor import check_processor_is_like
from ftpipe.pipeline.digests import digest_of
from ftpipe.pipeline.errors import InputError
from ftpipe.pipeline.progress import Reporter, count
from ftpipe.pipeline.setting_declarations import keyed_values, nested, settings_of, value_of
from ftpipe.runs.context import Context
from ftpipe.runs.run import Run
from ftpipe.runs.settings import Config
from ftpipe.runs.shared_recipe import recipe_of_run
from ftpipe.training.checkpoints import Checkpoints, TrainingState, damage_to, digests_as_saved, read_state
from ftpipe.training.objective_metrics import has_stalled, step_to_export
from ftpipe.training.schedule import Batches, learning_rate
from ftpipe.training.settings import TrainSettings

# Prefixes of the settings that a continued run may change. Neither the checkpoint nor the row order depends on them.
_MAY_CHANGE = (
    "train.max_steps",
    "train.epochs",
    "train.lr",
    "train.min_lr",
    "train.schedule",
    "train.decay_ratio",
    "train.warmup_",
    "train.max_warmup_steps",
    "train.weight_decay",
    "train.max_grad_norm",
    "train.loss_scale",
    "train.early_stopping",
    "train.adam_",
    "train.router_loss",
    "train.result",
    "train.best_tolerance",
    "train.eval_subset",
    "device.kind",
    "device.precision",
    "model.trust_remote_code",
)


@dataclass(frozen=True)
class Continuation:
    """The earlier run and checkpoint that training continues from (train.continue_from)."""

    run: Run
    checkpoint: Path
    state: TrainingState

    @classmethod
    def of(cls, config: Config) -> "Continuation | None":
        if config.train.continue_from is None:
            return None
        run = Run.open(config.train.continue_from)
        # The last step, also where an earlier one was exported as the best.
        step = run.record.get("training", {}).get("steps") if run.step is None else run.step
        checkpoint = run.checkpoint(step)
        try:
            return cls(run, checkpoint, read_state(checkpoint))
        except (OSError, ValueError, KeyError):
            raise _damaged(checkpoint, "its state is unreadable") from None

    @property
    def digest(self) -> str:
        return digest_of([self.run.record["train_key"], digests_as_saved(self.checkpoint)])

    @property
    def result(self) -> Path:
        """Return the checkpoint of the model that the earlier run gave its user, which need not be its last."""
        return self.run.checkpoints().get(self.run.result_step or 0, self.checkpoint)

    def unfilled_rows(self, train: TrainSettings) -> int:
        """Return how many fewer rows the parent run read than steps × batch size, due to partial batches."""
        return self.state.step * train.batch_size - self.state.rows_read

    def changed_settings(self, config: Config) -> dict[str, Any]:
        """Return the parent run's values for the settings that must stay the same but differ in `config`."""
        changed = {}
        for key, value in keyed_values(config).items():
            declared = settings_of(Config)[key]
            earlier = declared.as_keyed(self.run.values.get(key, declared.default))
            if declared.shapes_training and not key.startswith(_MAY_CHANGE) and value != earlier:
                changed[key] = earlier
        return changed

    def check(self, context: Context) -> None:
        """Raise if the settings, data or model do not allow continuing from this checkpoint. This reads no rows."""
        config, run, record = context.config, self.run, self.run.record
        for key, earlier in self.changed_settings(config).items():
            raise InputError(
                f"{key} is {value_of(config, key)}, but was {earlier} in {run.path}, so its training cannot be "
                f"continued. Leave that as it was, or start a new training from its result with model.name={run.path}."
            )
        if context.model.weights_digest != record["model"]["digest"]:
            raise InputError(f"model.name={config.model.name} is not the model that {run.path} was trained from.")
        if processor := run.saved_processor(context.model):
            check_processor_is_like(context.model, processor)
        if context.data.fingerprints != record["data_fingerprint"]:
            raise InputError(
                f"The data has changed since {run.path}, so its place in the rows is lost. Name the original with "
                f"data.path=, or train on this data from that run's result with model.name={run.path}."
            )
        held_out = 0 if record["eval_data_fingerprint"] else run.value("data.eval_rows")
        if held_out != (0 if context.data.eval_sources else config.data.eval_rows):
            raise InputError(
                f"Other rows would be held out than in {run.path}, which changes the order of the rest. "
                "Leave data.eval_rows and data.eval_path as they were."
            )
        if run.four_bit_format != context.four_bit_format:
            raise InputError(f"{run.path} was trained in the 4-bit format of {record['device']}. Continue it there.")
        if (config.train.max_steps or self.state.step + 1) <= self.state.step:
            raise self._nothing_left(config.train)
        if has_stalled(self.state.history, config.train, by_score=config.eval.by_score):
            raise InputError(f"{run.path} would stop early at once. Raise train.early_stopping, or set it to null.")
        if (best := self._best(config)) and best not in run.checkpoints():
            raise InputError(f"Step {best} may stay the best, but {run.path} did not keep it. Add train.result=last.")
        for checkpoint in {self.checkpoint, self.result}:
            if damage := damage_to(checkpoint, context.store.digests):
                raise _damaged(checkpoint, damage)

    def describe_schedule(self, train: TrainSettings, rows: ShardRows, batches: Batches) -> str:
        """Check that training can continue on these rows, and describe the remaining learning rate schedule."""
        run = self.run
        if batches.total_rows <= self.state.rows_read:
            raise self._nothing_left(train)
        if content := run.record.get("rows_with_images", {}).get("train"):
            if rows.head(run.record["data"]["usable"]).fingerprint() != content:
                raise InputError(
                    f"An image, the tokenizer or the chat template has changed since {run.path}. Restore it, or train "
                    f"on these rows from that run's result with model.name={run.path}."
                )
        elif [probe_of(rows)[0].to_json()] != run.record["tokens"]["probe"][:1]:
            raise InputError(
                f"The first row's tokens are not those of {run.path}, so the tokenizer or the chat template has "
                "changed. Name the original with model.chat_template=FILE."
            )
        step, steps, last = self.state.step, batches.steps, self.state.history[-1]["lr"]
        rates = [learning_rate(train, each, steps) for each in range(step + 1, steps + 1)]
        opening = f"Continuing {run.path.name} after step {step:,}, to step {steps:,}. The learning rate"
        if {last} == set(rates):
            return f"{opening} stays at {last:.2e}."
        peak = f", peaks at {max(rates):.2e}" if max(rates) > max(rates[0], rates[-1]) else ""
        return (
            f"{opening} was {last:.2e}. It now follows the {train.schedule} schedule of a run of {steps:,} steps: "
            f"it starts at {rates[0]:.2e}{peak} and ends at {rates[-1]:.2e}."
        )

    def with_its_token_rows(self, prompt_format: PromptFormat, reporter: Reporter) -> PromptFormat:
        """Return `prompt_format` with the parent run's list of special tokens whose embeddings may be trained."""
        # That list decides which embedding rows the parent's checkpoint holds, so it cannot change.
        own = self.run.record["tokens"]["chat_token_ids"]
        if further := {*prompt_format.chat_token_ids} - {*own}:
            problem = f"The further rows hold {count(len(further), 'chat token')} that {self.run.path} never met."
            fix = "an adapter leaves them unlearnt: train afresh for the whole length."
            if prompt_format.template_is_foreign and self.run.value("method.rank"):
                raise InputError(f"{problem} The template is not the model's own, and {fix}")
            reporter.warn(f"{problem} If the model has not learnt those, {fix}")
        return replace(prompt_format, chat_token_ids=own)

    def copy_checkpoints(self, config: Config, checkpoints: Checkpoints) -> None:
        """Copy in the parent run's checkpoint to continue from, plus its best checkpoint if train.result=best."""
        best = self._best(config)
        for checkpoint in [self.run.checkpoints()[best], self.checkpoint] if best else [self.checkpoint]:
            if not checkpoints.adopt(checkpoint):
                raise _damaged(checkpoint, "a file has changed")

    def _best(self, config: Config) -> int | None:
        return step_to_export(self.state.history, config.train, by_score=config.eval.by_score)

    def _nothing_left(self, train: TrainSettings) -> InputError:
        length = f"train.max_steps={train.max_steps}" if train.max_steps else f"train.epochs={train.epochs:g}"
        return InputError(
            f"{self.run.path} has already taken {count(self.state.step, 'step')}, so {length} leaves nothing to do. "
            f"Give the new total, such as train.max_steps={2 * self.state.step}, or more train.epochs."
        )


def _damaged(checkpoint: Path, damage: str) -> InputError:
    return InputError(f"The checkpoint {checkpoint} is damaged ({damage}). Run that run's command again to repair it.")


def lineage_of(context: Context) -> list[dict[str, Any]]:
    """List the ancestor runs that this run continues or uses as its base model, oldest first."""
    if origin := Continuation.of(context.config):
        return _through(origin.run, "continued", origin.state.step)
    if run := Run.as_model(context.config.model.name):
        return _through(run, "chained", run.result_step)
    return []


def _through(run: Run, relation: str, steps: int | None) -> list[dict[str, Any]]:
    """Return the lineage of a child of `run`: the ancestors of `run`, followed by `run` itself."""
    name, revision = run.record["model"]["name"], run.record["model"]["revision"]
    own = {
        "relation": relation,
        "run": run.folder_name,
        "train_key": run.record["train_key"],
        "method": run.value("method.name"),
        "objective": run.value("objective.name"),
        "steps": steps,
        "model": {"name": name if revision else Path(name).name, "revision": revision},
        "recipe": nested(recipe_of_run(run)),
    }
    whole = run.record.get("training", {}).get("steps" if relation == "continued" else "exported_step")
    own |= {"is_kept_step": steps != whole, "data_fingerprint": run.record["data_fingerprint"]}
    return [*run.record.get("lineage", []), own]
