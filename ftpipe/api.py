"""The public Python functions. Each imports its command when it is called, so that importing ftpipe stays light."""

from collections.abc import Sequence
from typing import Any

from ftpipe.pipeline.errors import InputError


def run(overrides: Sequence[str] = ()) -> dict[str, Any]:
    """Run, reuse or resume what the command line would, and return run.json's record with the folder as `path`."""
    from ftpipe.commands.run import run_once

    if isinstance(overrides, str):
        raise InputError('ftpipe.run takes a list of overrides, such as ["+recipe=quickstart", "train.lr=1e-4"].')
    return run_once(overrides)
