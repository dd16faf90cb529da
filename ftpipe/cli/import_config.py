"""Turn an Axolotl, LLaMA-Factory or TRL config into a recipe that trains the same, or else end with status 2."""

import sys

from ftpipe.cli.arguments import positive, subcommand_parser
from ftpipe.importers.config_to_recipe import import_config, recipe_of, report_lines
from ftpipe.importers.key_report import MISSING, Verdict
from ftpipe.pipeline.atomic_files import user_path
from ftpipe.pipeline.errors import InputError
from ftpipe.reports.console import Display


def main(arguments: list[str]) -> int:
    parser = subcommand_parser("import", __doc__)
    parser.add_argument("file", metavar="FILE", help="the config, in YAML or JSON")
    parser.add_argument("--devices", type=positive, metavar="N", help="how many it trained on, for the batch size (1)")
    options = parser.parse_args(arguments)
    ledger, display = import_config(user_path(options.file), options.devices), Display()
    # Bytes, so that a file is UTF-8 whatever the terminal's encoding.
    sys.stdout.buffer.write(recipe_of(ledger).encode())
    sys.stdout.flush()
    display.info(f"Read {options.file} as a config for {ledger.trainer}.")
    for verdict in Verdict:
        if lines := report_lines(ledger, verdict):
            display.info("\n  ".join([f"\n{verdict.value}", *lines]))
    if ledger.under(Verdict.CANNOT):
        raise InputError(
            "Some settings cannot be translated, so the recipe would train something else. Its first lines list them."
        )
    asked = "".join(f" {key}=..." for key, value in ledger.settings.items() if value == MISSING)
    display.info(f"\nSave the recipe in this folder, where its paths start, and run: ftpipe +recipe=FILE.yaml{asked}")
    return 0
