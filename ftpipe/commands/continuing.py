"""Training a finished run further."""

import re
from collections.abc import Sequence
from dataclasses import replace

from ftpipe.commands.reopen import refuse_idle
from ftpipe.commands.run import run_composed
from ftpipe.config.compose import Composed, MissingValues, compose
from ftpipe.config.hydra_app import HydraApp
from ftpipe.config.layers import Layer
from ftpipe.config.recipe_limits import as_typed
from ftpipe.config.saved import saved_layer
from ftpipe.pipeline.errors import InputError
from ftpipe.runs.recipe import escaped
from ftpipe.runs.run import Run


def continue_run(name: str, overrides: Sequence[str], command: str) -> None:
    """Train on from a run's last checkpoint, into a new folder whose record names `command`."""
    run = Run.open(name)
    if run.record.get("status") in ("pruned", "paused") and run.step is None:
        _finish(run, overrides, command)
        return
    # A result that followed from early stopping must follow from it again.
    usual_result = "best" if run.value("train.early_stopping") else "last"
    left_behind = ["until", "train.result"] if run.value("train.result") == usual_result else ["until"]
    earlier = saved_layer(run, lambda key: key not in left_behind)
    earlier.values["train.continue_from"] = escaped(run.name)
    composed = _composed(run, overrides, earlier)
    run_composed(replace(composed, name=re.sub(r"-[0-9a-f]{8}$", "", run.path.resolve().name), command=command))


def _finish(run: Run, overrides: Sequence[str], command: str) -> None:
    """Take the rest of a stopped trial's steps, in its own folder. Other settings would make it another run."""
    refuse_idle(
        overrides,
        ["engine", "export", "eval.score", "objective.rewards", "until"],
        "a pruned trial, which is finished as planned,",
    )
    layer = saved_layer(run, lambda key: True)
    layer.values["output"] = escaped(str(run.path))
    run_composed(replace(_composed(run, overrides, layer), command=command))


def _composed(run: Run, overrides: Sequence[str], layer: Layer) -> Composed:
    try:
        return compose(HydraApp(), overrides, base=replace(layer, has_fixed_inputs=True))
    except MissingValues as error:
        own = " ".join(as_typed(key, run.value(key)) for key in error.keys)
        raise InputError(f"{error} A run's folder cannot name code. This run had: {own}") from None
