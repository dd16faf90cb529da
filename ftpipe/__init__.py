"""ftpipe: `make` for fine-tuning language models.

The names in `__all__` are the whole public Python interface.
"""

from collections.abc import Sequence
from typing import Any

from ftpipe.pipeline.errors import FtpipeError, InputError

__all__ = ["FtpipeError", "InputError", "run"]


def run(overrides: Sequence[str] = ()) -> dict[str, Any]:
    """Run, reuse or resume what the command line would, and return run.json's record with the folder as `path`."""
    from ftpipe.commands.run import run_once

    if isinstance(overrides, str):
        raise InputError('ftpipe.run takes a list of overrides, such as ["+recipe=quickstart", "train.lr=1e-4"].')
    return run_once(overrides)
