"""ftpipe: `make` for fine-tuning language models. The names in `__all__` are the whole public Python interface."""

from ftpipe.api import Model, load, run, sweep
from ftpipe.pipeline.errors import FtpipeError, InputError

__all__ = ["FtpipeError", "InputError", "Model", "load", "run", "sweep"]
