"""Writes the exports' model cards, and publishes the exports to other programs and the Hub.

A card gives the base model, the data's fingerprint, the results, the recipe and the lineage. It names no local folder,
and its recipe asks for the settings that hold the user's own text.
"""

import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import PurePath
from typing import Any

import yaml

from ftpipe.exporters.format import ExportInputs, format_named
from ftpipe.exporters.hub_upload import push
from ftpipe.pipeline.progress import figure
from ftpipe.pipeline.setting_declarations import nested
from ftpipe.reports.redaction import file_names, public_metric, public_settings, with_numbered_folders
from ftpipe.reports.upload_contents import UploadContents, UsersChanges
from ftpipe.runs.context import Context
from ftpipe.runs.folder_writer import RunWriter
from ftpipe.runs.run import Run
from ftpipe.runs.shared_recipe import portable_recipes, recipe_of, recipe_text

_RELATIONS = {"chained": "Its result was the next run's base", "continued": "The next run continued it"}


class Publisher:
    """Writes the model cards for the exports of one checkpoint, and publishes those exports.

    Make it before the exports are written into `folder`, so that it sees what the user has deleted there.
    """

    def __init__(self, context: Context, step: int, run: RunWriter, folder: RunWriter, trained: ExportInputs) -> None:
        self._trained = trained
        self.context, self.step, self.run, self.folder = context, step, run, folder
        self._changes = UsersChanges(folder.path, context.store.digests) if context.config.export.hub_repo else None

    def write_cards(self, formats: Iterable[str]) -> None:
        """Write the model cards. They are not cached, since results can change without the weights changing."""
        for name in formats:
            if place := format_named(name).card_path:
                self.folder.publish_text(self._card(name), place)
        if self._changes:
            self._changes.delete_again()

    def publish(self, formats: Iterable[str]) -> list[str]:
        """Upload the exports to the Hub or register them with Ollama, if requested. Return summary lines."""
        settings, reporter = self.context.config.export, self.context.reporter
        done = [said for name in formats if (said := format_named(name).publish(settings, self.folder.path, reporter))]
        return [*done, self._upload(self._changes)] if self._changes else done

    def _upload(self, changes: UsersChanges) -> str:
        settings, reporter, run = self.context.config.export, self.context.reporter, Run(self.run.path)
        contents = UploadContents(self.context, self.folder.path, run.prompt_format, run.record.get("lineage") or [])
        changes.refuse_restored(contents.sent)
        contents.check(changes.deleted)
        with reporter.progress(f"uploading to {settings.hub_repo}"):
            address = push(settings, contents.upload(run.record["train_key"], changes.deleted))
        if changes.deleted:
            reporter.warn(
                f"Not uploaded, since you deleted it: {', '.join(changes.deleted)}. "
                "To have it written again, export once without export.hub_repo."
            )
        if contents.left_out:
            reporter.info(f"  Not uploaded, since it is no part of an export: {', '.join(contents.left_out)}.")
        return f"uploaded to {address} ({'public' if settings.hub_public else 'private'})"

    def _card(self, name: str) -> str:
        run = Run(self.run.path, self.run.record)
        *earlier, training = with_numbered_folders(portable_recipes(run))
        # `ftpipe export` replaces some of training's settings, so only the export's come from this command.
        now = recipe_of(self.context.config, run.record)
        recipe = {key: value for key, value in training.items() if not key.startswith("export.")}
        recipe |= {key: value for key, value in now.items() if key.startswith("export.")}
        # The whole run's length, since its recipe is the whole run's.
        record = {**run.record, **self.folder.record, "training": run.record.get("training")}
        lineage = zip(run.record.get("lineage") or [], earlier, strict=True)
        record["lineage"] = [{**entry, "recipe": its_recipe} for entry, its_recipe in lineage]
        # This command may run on another device than training did.
        four_bits = self._trained.quantization
        if four_bits and run.four_bit_format:
            four_bits = replace(four_bits, format=run.four_bit_format)
        trained = replace(self._trained, precision=run.record["precision"], quantization=four_bits)
        usage = format_named(name).usage(trained, self.folder.path / format_named(name).path)
        return model_card(name, recipe, record, self.step, usage)


def model_card(kind: str, recipe: dict[str, Any], record: dict[str, Any], step: int, usage: str = "") -> str:
    """Return the model card's Markdown for one export format."""
    base, lineage = record["model"], record.get("lineage") or []
    method, objective = recipe["method.name"], recipe["objective.name"]
    is_adapter = format_named(kind).is_adapter
    metadata: dict[str, Any] = {"library_name": format_named(kind).library, "pipeline_tag": "text-generation"}
    # An adapter fits only its own base. A whole model descends from the first run's too.
    bases = [base] if is_adapter else [base, *(run["model"] for run in reversed(lineage))]
    if on_hub := next((each["name"] for each in bases if each.get("revision")), None):
        metadata |= {"base_model": on_hub, "base_model_relation": "adapter" if is_adapter else "finetune"}
    metadata["tags"] = ["ftpipe", method, objective]
    fingerprints = ", ".join(map(_code, record.get("data_fingerprint") or []))
    lines = [
        f"---\n{yaml.safe_dump(metadata, sort_keys=False, allow_unicode=True, width=120)}---\n",
        f"# {_code(on_hub or _name_of(base))}, fine-tuned with ftpipe\n",
        f"- Base model: {_described(base)}",
        f"- Method: {method}, on {record['device']} in {record['precision']}",
        f"- Objective: {objective}" + (f". {_code(note)}" if (note := record.get("objective_note")) else ""),
        f"- Data fingerprint: {fingerprints or 'unknown'}\n",
        "## Results\n",
        *_results(record, step),
        "\n## Recipe\n",
        "Save this as `recipe.yaml`, put any files that it names beside it, and run `ftpipe +recipe=recipe.yaml`.",
        "It asks for any setting that is `???` here: code and the author's own text are left out.\n",
        _recipe_block(recipe),
        *(["## Usage\n", usage] if usage else []),
        *_lineage(lineage),
    ]
    return "\n".join(lines)


def _results(record: dict[str, Any], step: int) -> list[str]:
    training, loss = record.get("training") or {}, record.get("eval_loss") or {}
    lines = []
    if training:
        lines.append(f"- Trained for {training['steps']:,} steps on {training['tokens']:,} tokens")
    if step != training.get("steps"):
        lines.append(f"- These are the weights of step {step:,}")
    if step == training.get("exported_step"):
        if start := record.get("before_step"):
            lines.append(f'- "Before" is step {start:,} of the run that this one continues')
        if loss.get("after") is not None:
            lines.append(f"- Held-out loss: {loss['before']:.4f} before, {loss['after']:.4f} after")
        if "reward" in (rewards := record.get("eval_rewards") or {}).get("after", {}):
            before, after = (rewards[when]["reward"] for when in ("before", "after"))
            lines.append(f"- Held-out reward: {before:.4f} before, {after:.4f} after")
        if scoring := record.get("scoring"):
            lines.append(f"- Held-out score {_change(scoring, *record['eval_score'].values())}")
    chosen = [each for each in record.get("evaluations") or [] if each["in_card"]]
    lines += [_evaluation(each) for each in chosen if each["step"] == step]
    for name, export in record["exports"].items():
        check = export["check"]
        distance = "" if check["kl"] is None else f", KL divergence {check['kl']:.2g} from the trained model"
        lines.append(f"- Check of `{name}`: {check['status']}{distance}")
    return lines


def _evaluation(result: dict[str, Any]) -> str:
    base, tuned = result["base"], result["tuned"]
    parts = [f"{name} {base[name]:.4f} before, {tuned[name]:.4f} after" for name in ("loss", "reward") if name in tuned]
    if tuned["score"] is not None:
        parts.append(f"score {_change(result, base['score'], tuned['score'])}")
    return f"- On {_code(file_names(result['data']))} ({result['rows']:,} rows): {'; '.join(parts)}"


def _change(scoring: dict[str, Any], before: float, after: float) -> str:
    old, new = (figure(each, is_share=scoring.get("is_share", True)) for each in (before, after))
    text = f"by {_code(public_metric(scoring['metric']))}: {old} before, {new} after"
    if baseline := scoring.get("baseline"):
        text += f", against {baseline['score']:.1%} for always giving the most common label"
    return f"{text} (on a sample of {scoring['scored_rows']:,} rows)" if scoring.get("sampled_from") else text


def _lineage(runs: list[dict[str, Any]]) -> list[str]:
    lines = ["## Lineage\n", "The runs that came before this one, oldest first.\n"] if runs else []
    for number, run in enumerate(runs, 1):
        lines += [
            f"### {number}. {_code(run['run'])}\n",
            f"- Base model: {_described(run['model'])}",
            f"- Method {_code(run['method'])}, objective {_code(run['objective'])}, {run['steps']:,} steps",
            f"- Train key: {_code(run['train_key'])}",
            f"- {_RELATIONS[run['relation']]}\n",
            _recipe_block(run["recipe"]),
        ]
    return lines


def _name_of(model: dict[str, Any]) -> str:
    return str(model["name"] if model.get("revision") else PurePath(model["name"]).name)


def _described(model: dict[str, Any]) -> str:
    if model.get("revision"):
        return f"{_code(model['name'])}, at revision {_code(model['revision'])}"
    digest = f" with the fingerprint {_code(model['digest'])}" if model.get("digest") else ""
    return f"{_code(_name_of(model))}, a local model{digest}"


def _recipe_block(settings: dict[str, Any]) -> str:
    text = recipe_text(nested(public_settings(settings, withheld="???")))
    return f"{_ticks(text, 3)}yaml\n{text}{_ticks(text, 3)}\n"


def _ticks(text: str, at_least: int) -> str:
    """Return a Markdown code fence that is longer than any run of backticks in the text."""
    return "`" * max([at_least, *(len(run) + 1 for run in re.findall("`+", text))])


def _code(text: str) -> str:
    ticks, gap = _ticks(text, 1), " " if "`" in text else ""
    return f"{ticks}{gap}{' '.join(text.split())}{gap}{ticks}"
