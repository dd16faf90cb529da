"""Reading what earlier releases wrote: commit 6b36cf5 ("the first release") and b485a62 ("the second release").

No other module knows their formats. Records, settings and shared recipes are converted in memory, and data in the
current format passes through unchanged. Checkpoints need no conversion, since their reader accepts every format.

Those releases wrote no `identity` field in run.json. Only the training cache key shows which rewards, scorer and
tokenizer such a run had, so this module can also compute their cache keys. A run that is recognized by its old key
keeps that key permanently.
"""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import islice, permutations
from pathlib import Path
from typing import Any

from ftpipe.models.experts import may_have_experts
from ftpipe.models.files import ModelFiles, fingerprint, tokenizer_files
from ftpipe.pipeline.atomic_files import read_json
from ftpipe.pipeline.cache_store import MANIFEST, Store
from ftpipe.pipeline.digests import digest_of
from ftpipe.pipeline.errors import InputError
from ftpipe.pipeline.setting_declarations import by_key, nested, settings_of, spec_of
from ftpipe.runs.settings import Config

Values = dict[str, Any]

# The defaults of both releases that were not null, for the settings that shape training.
_DEFAULTS = by_key(
    {
        "seed": 0,
        "model": {"name": "HuggingFaceTB/SmolLM2-135M-Instruct", "trust_remote_code": False},
        "method": {"name": "lora", "rank": 16, "alpha": 32.0, "rslora": False, "dropout": 0.0, "vision": "frozen"}
        | {"double_quant": True, "unfreeze_rank_ratio": 0.25},
        "device": {"master_weights": True},
        "data": {"streaming": False, "shuffle_buffer": 10000, "eval_shuffle": False, "train_on": "answers"}
        | {"reasoning": "keep", "overflow": "turns", "broken_rows": "stop", "template_date": "2026-01-01"},
        "objective": {"name": "sft", "loss": "sigmoid", "gamma": 0.5, "samples": 8, "averaging": "dapo"}
        | {"mask_cut_off": False, "top_k": 32, "on_policy": False},
        "train": {"batch_size": 8, "shuffle": True, "optimizer": "adamw", "schedule": "cosine", "min_lr": 0.0}
        | {"decay_ratio": 0.2, "weight_decay": 0.0, "max_grad_norm": 1.0, "router_loss": 0.0}
        | {"adam_beta1": 0.9, "adam_beta2": 0.999, "adam_epsilon": 1e-8}
        | {"loss_scale": "dynamic", "loss_scale_start": 2.0**16, "loss_scale_window": 2000, "loss_scale_factor": 2.0}
        | {"loss_scale_min": 1.0, "loss_scale_max": 2.0**31},
        "eval": {"select_by": "loss"},
    },
    Config,
)
_MAX_LENGTH = 2048
# The default learning rates by objective: of an adapter, and of the other methods.
_RATES = {"dpo": (2e-5, 1e-6), "kto": (2e-5, 1e-6), "grpo": (1e-5, 1e-6)}
# A shared sweep and an inline recipe have no `expect`. They are known by pinning settings that users seldom write.
_PINNED_BY_SHARE = ("data.template_date", "data.broken_rows", "train.adam_epsilon", "train.router_loss")
_FIGURES = ("loss", "reward", "score")
# Earlier runs did not record what their rewards and their scorer import.
_LATER_INPUTS = ("what the rewards import", "what the scorer imports")
_UNKEYED_AT_DEFAULT = [f"objective.{name}" for name in ("samples", "averaging", "mask_cut_off", "top_k", "on_policy")]


def migrate_record(record: Values) -> Values:
    """Add the fields that the first release's run.json lacks."""
    for evaluation in record.get("evaluations") or []:
        evaluation.setdefault("in_card", True)
    for earlier in record.get("lineage") or []:
        if "is_kept_step" not in earlier:
            recipe = with_later_settings(by_key(earlier["recipe"], Config))
            runs_to_its_end = recipe.get("train.result") == "last" and not recipe.get("train.early_stopping")
            earlier["is_kept_step"] = runs_to_its_end and earlier["steps"] < recipe.get("train.max_steps", 0)
            earlier["recipe"] = nested(recipe)
    return record


def migrate_settings(values: Values, record: Mapping[str, Any]) -> Values:
    """Convert the settings in an earlier release's config.yaml to the current format."""
    # The first release trained on rows whatever other fields they had.
    values = {"data.check_fields": False} | with_later_settings(values)
    if "identity" not in record and "max_length" in record:
        # Unset, it was at most 2,048. It is now the model's limit.
        values["data.max_length"] = record["max_length"]
    if values.get("device.precision") == "auto" and (record.get("device"), record.get("precision")) == ("cuda", "fp32"):
        # In the first release `auto` gave a T4 or V100 fp32. It now gives fp16.
        values["device.precision"] = "fp32"
    return values


def migrate_recipe(values: Values) -> Values:
    """Upgrade a config file that an older `ftpipe share` wrote, by adding the settings introduced since."""
    # A shared recipe pins every setting that is not null. Other recipes follow the current defaults.
    is_shared = "expect.tokens" in values or all(key in values for key in _PINNED_BY_SHARE)
    return with_later_settings(values) if is_shared else values


def with_later_settings(values: Values) -> Values:
    """Fill in the settings that an old run lacks, with values that preserve the old behavior."""
    later = {
        key: declared.earlier_value
        for key, declared in settings_of(Config).items()
        if key not in values
        and declared.shapes_training
        and declared.earlier_value != declared.default
        and all(each.holds(values.get(each.subject)) for each in declared.rules.needs if each.is_strict)
    }
    return values | later


def evaluation_id(record: Mapping[str, Any], result: Values) -> str:
    """Return an id for an evaluation result, reusing the id if run.json already has the same evaluation."""

    def is_repeated(stored: Values) -> bool:
        if "key" in stored:
            return bool(stored["key"] == result["key"])
        # The releases made ids from cache keys, so their evaluations are known by what they measured.
        figures = [(stored[side].get(name), result[side].get(name)) for side in ("base", "tuned") for name in _FIGURES]
        return all(stored.get(name) == result[name] for name in ("data", "step", "rows", "metric")) and all(
            old == new or (None not in (old, new) and math.isclose(old, new, rel_tol=1e-3)) for old, new in figures
        )

    return str(next((each["id"] for each in record.get("evaluations", []) if is_repeated(each)), result["key"]))


def has_history_of(run_metrics: Path, checkpoint_metrics: Path) -> bool:
    """Return whether a run logged the step that a checkpoint ends with, or may have.

    The first release recorded no digests of its checkpoints.
    """
    with suppress(OSError, ValueError, LookupError):
        last = json.loads(checkpoint_metrics.read_bytes().splitlines()[-1])
        logged = map(json.loads, run_metrics.read_bytes().splitlines()[last["step"] - 1 :][:1])
        return any(all(repr(each.get(key)) == repr(last.get(key)) for key in ("loss", "lr")) for each in logged)
    return True


def training_inputs(record: Mapping[str, Any], cache: Path | None) -> Values:
    """Return the digests of what a run was trained with, such as its teacher and rewards, as far as they are known."""
    if identity := record.get("identity"):
        return dict(identity["inputs"])
    # Of a released run's rewards, only its cache has a digest.
    manifest = read_json(cache / "train" / record["train_key"] / MANIFEST) if cache else None
    teacher = {"the teacher": record["teacher"]["digest"]} if "teacher" in record else {}
    return {**(manifest or {}).get("task", {}).get("inputs", {}), **teacher}


def saved_settings(
    record: Mapping[str, Any], read_values: Callable[[], Values], current: Values, model: ModelFiles
) -> tuple[Values, frozenset[str]] | None:
    """Return a stored run's training settings and the names of those set explicitly, or None if unreadable."""
    if identity := record.get("identity"):
        return identity["settings"], frozenset(identity["given"])
    try:
        values, given = _derived_identity(record, read_values(), model)
    except InputError:
        return None
    declared = settings_of(Config)
    keyed = {key: declared[key].as_keyed(value) for key, value in values.items()}
    saved = {key: keyed[key] for key in keyed if key in current or declared[key].shapes_training}
    saved.pop("objective.rewards", None)
    return saved, frozenset(given & saved.keys())


def assumed_settings(current: Values, model: ModelFiles) -> Values:
    """Return the settings that a release gave the current command, for a run whose own cannot be read."""
    unset = {key: value for key, value in _defaults_now_chosen(current).items() if current[key] is None}
    unset |= {"data.merge_labels": False, "data.test_rows": "train"}
    unset["data.max_length"] = current["data.max_length"] or model.within_context(_MAX_LENGTH)
    if current["data.overflow"] in (None, "stop"):
        unset["data.overflow"] = "turns"
    unset |= {key: True for key in ("method.legacy_targets", "objective.legacy_weights") if key in current}
    return current | unset | ({"train.epochs": None} if current["train.max_steps"] else {})


def _defaults_now_chosen(values: Values) -> Values:
    """Return the releases' fixed defaults of the settings that rules choose today."""
    adapter_rate, full_rate = _RATES.get(values["objective.name"], (2e-4, 2e-5))
    return {
        "train.lr": full_rate if values["method.name"] in ("full", "osft") else adapter_rate,
        "train.epochs": 1.0,
        "train.result": "best" if values.get("train.early_stopping") else "last",
    }


def _derived_identity(record: Mapping[str, Any], values: Values, model: ModelFiles) -> tuple[Values, set[str]]:
    """Reconstruct an old run's effective settings, and the names of the non-default settings."""
    values = _DEFAULTS | values
    objective, loss = values["objective.name"], values["objective.loss"]
    defaults = _DEFAULTS | {
        **_defaults_now_chosen(values),
        "train.warmup_ratio": 0.0 if values["train.schedule"] == "constant" else 0.05,
        "objective.beta": 0.0 if objective == "grpo" else 2.0 if loss == "simpo" else 0.1,
        "objective.sft_weight": 1.0 if loss == "orpo" else 0.0,
        "objective.temperature": 1.0,
        "data.hold_out_by": "position",
        "objective.max_new_tokens": 256,
        "data.merge_labels": False,
        "data.test_rows": "train",
        "method.legacy_targets": True,
        "objective.legacy_weights": True,
        # True in the first release, and false in the second.
        "method.legacy_experts": values.get("method.legacy_experts"),
    }
    given = {key for key, value in values.items() if value not in (None, defaults.get(key))}
    # The bundled recipes set these two, and no longer do.
    given -= {key for key in ("data.max_length", "data.overflow") if f"{key}=" not in record["command"]}
    if not may_have_experts(model.config):
        values["method.legacy_experts"] = False
    resolved = {"device.kind": record["device"], "device.precision": record["precision"]}
    return values | resolved | {"data.max_length": record["max_length"]}, given


def token_fingerprints(record: Mapping[str, Any]) -> dict[str, str]:
    """Return the hashes of the tokenized data that a run was trained on, or {} for an earlier release's run."""
    return dict(record.get("identity", {}).get("tokens", {}))


def has_same_tokens(record: Mapping[str, Any], tokenized: Values, trained_on: dict[str, str]) -> bool:
    """Return whether a stored run was trained on the same tokens as the current command has produced."""
    # `trained_on` holds the fingerprints of those splits in `tokenized` that affect the weights.
    if recorded := token_fingerprints(record):
        return recorded == trained_on
    # A released run's one fingerprint also covers the held-out rows.
    fingerprints = [tokenized[name]["fingerprint"] for name in ("train", "evaluation") if name in tokenized]
    if record["tokens_fingerprint"] == digest_of(fingerprints):
        return True
    is_held_out_alike = (
        record["data"]["evaluation"] and "evaluation" in tokenized and not record["eval_data_fingerprint"]
    )
    if is_held_out_alike and "rows_with_images" not in record:
        return False
    # The evaluation rows may be what has changed, so the counts of the training rows must do.
    return all(record["data"][name] == tokenized["train"]["counts"][name] for name in ("tokens", "labelled"))


class CommandInputs:
    """The current command's config and input digests, for comparing with a stored run from any release."""

    def __init__(self, config: Config, inputs: Values, eval_data: list[str], model: ModelFiles, shards: Path) -> None:
        self._config, self._inputs, self._eval_data = config, inputs, eval_data
        self._model, self._shards = model, shards

    def are_those_of(self, record: Mapping[str, Any], settings: Values) -> bool:
        """Return whether a stored run had the same data, tokenizer, model and code as the current command."""
        if "identity" in record:
            unknown = {name: each for name, each in self._inputs.items() if name in _LATER_INPUTS}
            return bool(unknown | record["identity"]["inputs"] == self._inputs)
        keys = self.released_train_keys(settings.get("method", {}), record.get("rows_with_images", {}))
        return record["train_key"] in keys

    def had_evaluation_key(self, key: str | None, images: str | None, *, is_size_given: bool) -> bool:
        """Return whether `key` is the cache key that an earlier release computed for the current held-out rows."""
        # A run whose number of held-out rows was left to an earlier rule now has that number in its settings.
        sizes = [self._config.data.eval_rows] if is_size_given else [self._config.data.eval_rows, None]
        return key in [self._evaluation_rows(size, images) for size in sizes]

    def released_train_keys(self, method: Values, images: Mapping[str, str]) -> Iterator[str]:
        """Yield each training cache key that an earlier release could have computed for these inputs."""
        # `method` is the stored run's `method` section, and `images` is its `rows_with_images`.
        config, spec = self._config, spec_of(self._config, "train")
        for key in ("method.targets", "method.modules_to_save"):
            if key in spec:
                as_typed = method.get(key.removeprefix("method.")) or spec[key]
                spec[key] = _first_spelling(self._model.store, spec[key], as_typed)
        left_out = [key for key in _UNKEYED_AT_DEFAULT if spec.get(key) == _DEFAULTS[key]]
        for key in (*left_out, "objective.rewards", "method.legacy_experts"):
            spec.pop(key, None)
        names = "the model", "the rewards", "the teacher", "the run that it continues"
        inputs = {name: self._inputs[name] for name in names if name in self._inputs}
        inputs["the training rows"] = self._training_rows(images.get("train"))
        if config.train.is_steered_by_evaluation:
            spec["train.eval_every"] = config.train.eval_every
            inputs["the evaluation rows"] = self._evaluation_rows(config.data.eval_rows, images.get("evaluation"))
            if config.eval.by_score:
                scorer = {name: getattr(config.eval, name) for name in ("select_by", "regex", "labels")}
                scorer |= {"max_new_tokens": config.eval.max_new_tokens, "score": self._inputs["the scorer"]}
                spec |= {f"eval.{name}": value for name, value in scorer.items() if value}
        # The cache that knew the targets' first order may be gone. Seven targets have 5,040 orders.
        orders = islice(permutations(spec["method.targets"]), 5040) if "method.targets" in spec else []
        for order in [{}, *({"method.targets": each} for each in orders)]:
            # The second release marked the runs in which experts were adapted or quantized.
            for mark in ({}, {"method.experts": "trained"}):
                yield digest_of({"kind": "train", "version": 1, "spec": spec | order | mark, "inputs": inputs})[:32]

    def _evaluation_rows(self, eval_rows: float | None, images: str | None) -> str:
        origin = "the evaluation data" if self._eval_data else "the data"
        order = [origin, self._eval_data or self._inputs["the data"], eval_rows]
        return self._rows([*order, "shuffled"] if self._config.data.eval_shuffle else order, images)

    def _training_rows(self, images: str | None) -> str:
        config = self._config
        spec = {"train.shuffle": config.train.shuffle}
        if config.train.shuffle:
            spec |= {
                key: value for key, value in spec_of(config, "bound").items() if key in ("seed", "data.shuffle_buffer")
            }
        return self._rows([self._inputs["the data"], spec, 0 if self._eval_data else config.data.eval_rows], images)

    def _rows(self, order: list[Any], images: str | None) -> str:
        order_key = digest_of([1, 1, spec_of(self._config, "prepare"), *order])[:32]
        inputs = {"the tokenizer": self._tokenizer(), "the chat template": self._inputs["the chat template"]}
        key = digest_of([2, order_key, spec_of(self._config, "tokenize"), inputs])[:32]
        if images:
            return digest_of([key, images])[:32]
        # Shards that an upgrade had outdated named the key that replaced theirs.
        while later := (read_json(self._shards / key / "made_by.json") or {}).get("replaced_by"):
            key = later
        return key

    def _tokenizer(self) -> str:
        """Return the tokenizer digest of earlier releases, which also hashed unrelated files in the folder."""
        model, store = self._model, self._model.store
        if model.commit or model.result:
            return model.tokenizer_digest
        small, read = (fingerprint(paths, store) for paths in tokenizer_files(model.folder))
        return digest_of([_first_spelling(store, ["tokenizer", read], small), model.config["model_type"]])


def _first_spelling(store: Store, meaning: Any, spelling: Any) -> Any:
    """Return a value as an old cache first recorded it (a list's order, say), to reproduce old cache keys."""
    # The second release built the cache keys of all equivalent values from whichever form it saw first.
    return (store.get(["first spelling", meaning]) or {"spelling": spelling})["spelling"]
