"""List the devices, packages and programs here, and train a tiny model on each device against the CPU's result."""

import platform

from ftpipe.cli.arguments import subcommand_parser
from ftpipe.commands.doctor import Check, check_devices, installed_packages, installed_programs
from ftpipe.pipeline.reporting import count


def main(arguments: list[str]) -> int:
    subcommand_parser("doctor", __doc__).parse_args(arguments)
    _list("system", {platform.platform(): ""})
    _list("packages", installed_packages())
    _list("programs", installed_programs())
    checks = []
    for found in check_devices():
        if isinstance(found, Check):
            checks.append(found)
            print(f"  {found.name:<9} {'ok' if found.passed else 'FAILED':<7} {found.details}", flush=True)
        else:
            print(f"\n{found.kind:<9} {found.details}", flush=True)
    failures, losses = sum(not check.passed for check in checks), checks[0].expected
    trained = f"the loss falls from {losses[0]:.3f} to {losses[-1]:.3f} in {len(losses)} steps"
    print(f"\n{count(failures, 'check')} failed." if failures else f"\nAll checks passed: {trained} everywhere.")
    return int(failures > 0)


def _list(title: str, found: dict[str, str | None]) -> None:
    present = [f"{name} {version}".strip() for name, version in found.items() if version is not None]
    print(f"{title:<9} {', '.join(present) or 'none'}")
    if missing := [name for name, version in found.items() if version is None]:
        print(f"{'':<9} not found: {', '.join(missing)}")
