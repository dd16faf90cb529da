"""List the devices, packages and programs here, and check each device against the CPU. Nothing is downloaded."""

import platform
import time

from ftpipe.cli.arguments import subcommand_parser
from ftpipe.commands.doctor import check_devices, describe, find_devices, installed_packages, installed_programs
from ftpipe.pipeline.reporting import count, duration
from ftpipe.pipeline.versions import NEWEST_TESTED_TORCH, is_untested_torch


def main(arguments: list[str]) -> int:
    subcommand_parser("doctor", __doc__).parse_args(arguments)
    started, packages, devices = time.monotonic(), installed_packages(), find_devices()
    # Fenced, so that these lines keep their layout where the table is pasted as Markdown.
    print("```")
    _list("system", {platform.platform(): ""})
    _list("packages", packages)
    if is_untested_torch(torch := packages["torch"]):
        print(f"{'':<9} torch {torch} is newer than any that ftpipe was tested with, which is {NEWEST_TESTED_TORCH}")
    _list("programs", installed_programs())
    for kind, found in devices.items():
        print(f"{kind:<9} {describe(kind, found)}")
    print(f"```\n\n{_row('Device', 'Case', 'Result', 'Seconds', 'Against the plain model on the CPU in fp32')}")
    print(_row("-" * 6, "-" * 21, "-" * 6, "-" * 7, "-" * 42), flush=True)
    results = []
    for each in check_devices(devices):
        results.append(each)
        print(
            _row(each.kind, each.case, "ok" if each.passed else "FAILED", f"{each.seconds:.0f}", each.notes), flush=True
        )
    failures = sum(not each.passed for each in results)
    hardware = {each.kind: f"{each.kind} ({each.hardware})" for each in results if each.hardware}
    verdict = f"{failures} of {count(len(results), 'case')} FAILED" if failures else f"All {len(results)} cases passed"
    where, taken = " and ".join(hardware.values()) or "this machine", duration(time.monotonic() - started)
    print(f"\n{verdict} on {where}, in {taken}.")
    return int(failures > 0)


def _list(title: str, found: dict[str, str | None]) -> None:
    present = [f"{name} {version}".strip() for name, version in found.items() if version is not None]
    print(f"{title:<9} {', '.join(present) or 'none'}")
    if missing := [name for name, version in found.items() if version is None]:
        print(f"{'':<9} not found: {', '.join(missing)}")


def _row(kind: str, case: str, result: str, seconds: str, notes: str) -> str:
    """Return a row of a Markdown table, which also lines up in a terminal."""
    return f"| {kind:<6} | {case:<21} | {result:<6} | {seconds:>7} | {notes.replace('|', '/')} |"
