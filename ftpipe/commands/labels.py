"""The labels that a run's answers can be held to."""

from dataclasses import replace

from ftpipe.commands.predicting import Wanted
from ftpipe.commands.reopen import Reopened
from ftpipe.commands.usable import Usable
from ftpipe.config.compose import compose
from ftpipe.config.hydra_app import HydraApp
from ftpipe.config.saved import saved_layer
from ftpipe.pipeline.errors import InputError
from ftpipe.reports.console import Display
from ftpipe.runs.context import Context
from ftpipe.stages.bound import bound
from ftpipe.stages.prepare import prepare
from ftpipe.stages.scoring import training_labels, typed_labels


def labels_of(model: Usable) -> list[str]:
    """Return those that a run has recorded, or else its training rows' answers if those are labels and still there."""
    if not isinstance(model, Reopened):
        return []
    if labels := model.saved.record.get("labels"):
        return labels
    layer = saved_layer(
        model.saved, lambda key: not key.startswith(("eval.", "engine.", "device.")), asks_for_code=False
    )
    config, now = compose(HydraApp(), [], base=layer).config, model.context.config
    context = Context(replace(config, cache=now.cache, data_cache=now.data_cache), Display("error"))
    try:
        if [source.fingerprint for source in context.data.sources] != model.saved.record["data_fingerprint"]:
            return []
        return training_labels(context.data, bound(context.data, prepare(context.data)))
    except InputError:
        return []


def with_labels(wanted: Wanted, model: Usable, choice: bool | None) -> Wanted:
    """Add any labels to hold the answers to, and warn where asking for free text gives up the run's."""
    held = wanted.held_to(lambda usual: labels_to_hold_to(model, usual if choice is None else choice))
    if not held.labels and choice is None and labels_to_hold_to(model, None):
        model.context.reporter.warn(
            "With a temperature, samples or a limit on new tokens, the model writes freely and may invent labels. "
            "Remove that to hold it to the run's labels, or add --no-choice (in Python, choice=False)."
        )
    return held


def labels_to_hold_to(model: Usable, choice: bool | None) -> list[str]:
    """Return the labels for predicting. Unless the user says, a run is held to them if it was scored that way."""
    if choice is None:
        choice = isinstance(model, Reopened) and bool(model.saved.record.get("scoring", {}).get("ranks_labels"))
    if typed := typed_labels(model.context):
        return typed
    if not (labels := labels_of(model) if choice else []) and choice:
        raise InputError(
            f"The labels of {model.name} are not known: its answers are no labels, or it has no training data here. "
            "List them, as in eval.labels=[yes,no]."
        )
    return labels
