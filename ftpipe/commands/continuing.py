"""Training a finished run further."""

import re
from collections.abc import Sequence
from dataclasses import replace

from ftpipe.commands.reopen import refuse_idle
from ftpipe.commands.run import run_composed
from ftpipe.config.compose import compose
from ftpipe.config.hydra_app import HydraApp
from ftpipe.config.saved import saved_layer
from ftpipe.runs.recipe import escaped
from ftpipe.runs.saved import SavedRun


def continue_run(name: str, overrides: Sequence[str], command: str) -> None:
    """Train on from a run's last checkpoint, into a new folder whose record names `command`."""
    run = SavedRun.open(name)
    if run.record.get("status") in ("pruned", "paused") and run.step is None:
        _finish(run, overrides, command)
        return
    # A result that followed from early stopping must follow from it again.
    usual_result = "best" if run.value("train.early_stopping") else "last"
    left_behind = ["until", "train.result"] if run.value("train.result") == usual_result else ["until"]
    earlier = saved_layer(run, lambda key: key not in left_behind)
    earlier.values["train.continue_from"] = escaped(run.name)
    composed = compose(HydraApp(), overrides, base=replace(earlier, has_fixed_inputs=True))
    run_composed(replace(composed, name=re.sub(r"-[0-9a-f]{8}$", "", run.path.resolve().name), command=command))


def _finish(run: SavedRun, overrides: Sequence[str], command: str) -> None:
    """Take the rest of a stopped trial's steps, in its own folder. Other settings would make it another run."""
    refuse_idle(overrides, ["engine", "export", "eval.score", "until"], "a pruned trial, which is finished as planned,")
    layer = saved_layer(run, lambda key: True)
    layer.values["output"] = escaped(str(run.path))
    run_composed(replace(compose(HydraApp(), overrides, base=replace(layer, has_fixed_inputs=True)), command=command))
