"""Export a run, or one of its kept checkpoints, again. It needs neither the data nor the cache."""

from ftpipe.cli.arguments import run_parser
from ftpipe.commands.reopen import using


def main(arguments: list[str]) -> int:
    options = run_parser("export", __doc__, "export.formats=[gguf]").parse_intermixed_args(arguments)
    with using(options.run, ["device.fast_paths=false", *options.overrides], ["export"]) as run:
        run.export()
    return 0
