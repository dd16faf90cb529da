"""How many of other trainers' example configs `ftpipe import` translates, and why the others fail.

python -m benchmarks.importing axolotl/examples LLaMA-Factory/examples
"""

import argparse
import re
from collections import Counter
from pathlib import Path

from ftpipe.importers.config_to_recipe import import_config
from ftpipe.importers.key_report import Verdict
from ftpipe.pipeline.errors import InputError


def obstacles(config: Path) -> set[str]:
    try:
        ledger = import_config(config)
    except InputError as error:
        return {str(error).removeprefix(str(config)).strip()}
    return {re.sub(r"^\S+ is code", "The dataset's type is code", each.reason) for each in ledger.under(Verdict.CANNOT)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path, help="each is searched for YAML files, at any depth")
    reasons: Counter[str] = Counter()
    for folder in parser.parse_args().folders:
        found = [obstacles(config) for config in sorted(folder.rglob("*.y*ml"))]
        reasons.update(reason for each in found for reason in each)
        print(f"{folder}: {found.count(set())} of {len(found)} give a recipe that validates")
    for reason, count in reasons.most_common():
        print(f"{count:4} {reason}")


if __name__ == "__main__":
    main()
