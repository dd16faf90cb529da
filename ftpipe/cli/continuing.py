"""Train a finished run further, into a new run folder. train.max_steps and train.epochs give the new total."""

import re
import shlex
from dataclasses import replace

from ftpipe.cli.arguments import run_parser
from ftpipe.commands.run import run_composed
from ftpipe.config.compose import compose
from ftpipe.config.hydra_app import HydraApp
from ftpipe.config.saved import saved_layer
from ftpipe.runs.recipe_yaml import escaped
from ftpipe.runs.saved import SavedRun


def main(arguments: list[str]) -> int:
    options = run_parser("continue", __doc__, "train.max_steps=300").parse_intermixed_args(arguments)
    run = SavedRun.open(options.run)
    # A result that followed from early stopping must follow from it again.
    usual_result = "best" if run.value("train.early_stopping") else "last"
    left_behind = ["until", *["train.result"] * (run.value("train.result") == usual_result)]
    earlier = saved_layer(run, lambda key: key not in left_behind)
    earlier.values["train.continue_from"] = escaped(run.name)
    composed = compose(HydraApp(), options.overrides, base=replace(earlier, has_fixed_inputs=True))
    name = re.sub(r"-[0-9a-f]{8}$", "", run.path.resolve().name)
    run_composed(replace(composed, name=name, command=shlex.join(["ftpipe", "continue", *arguments])))
    return 0
