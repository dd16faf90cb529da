"""Run by the lowest environment's Python: runs the commands that it is given, then imports every module."""

import importlib
import io
import json
import pkgutil
import platform
import sys
from contextlib import redirect_stderr
from importlib import metadata
from pathlib import Path

import ftpipe
from ftpipe.cli.main import main

_EXTRAS = ("deepspeed", "gguf", "mlx", "mlx_lm", "submitit", "habana_frameworks", "triton", "uvicorn")


def outcome_of(arguments):
    with redirect_stderr(io.StringIO()) as messages:
        status = main(arguments)
    return {"status": status, "messages": " ".join(messages.getvalue().split())}


def import_everything():
    for module in pkgutil.walk_packages(ftpipe.__path__, "ftpipe."):
        try:
            if module.name != "ftpipe.__main__":
                importlib.import_module(module.name)
        except ModuleNotFoundError as error:
            if error.name.partition(".")[0] not in _EXTRAS:
                raise


if __name__ == "__main__":
    commands, packages = map(json.loads, sys.argv[1:])
    outcomes = {name: outcome_of(arguments) for name, arguments in commands.items()}
    import_everything()
    versions = {name: metadata.version(name) for name in packages}
    versions["python"] = ".".join(platform.python_version_tuple()[:2])
    Path("outcomes.json").write_text(json.dumps({"versions": versions, "outcomes": outcomes}), encoding="utf-8")
