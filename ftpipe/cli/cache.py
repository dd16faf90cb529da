"""Show what takes the cache's space, or free some. No finished run needs the cache."""

import json
import re
import time
from argparse import ArgumentTypeError
from pathlib import Path

from ftpipe.cli.arguments import byte_count, subcommand_parser
from ftpipe.commands.cache import Item, free_cache, list_cache, total_bytes
from ftpipe.pipeline.errors import explain_write_failures
from ftpipe.pipeline.files import user_path
from ftpipe.pipeline.reporting import size
from ftpipe.pipeline.store import default_cache
from ftpipe.reports.console import Display, printable

_SECONDS = {"m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_LARGEST = 10


def main(arguments: list[str]) -> int:
    parser = subcommand_parser("cache", __doc__)
    actions = parser.add_subparsers(dest="action", required=True)
    listing = actions.add_parser("ls", help="show the space by kind, and the largest entries")
    listing.add_argument("--json", action="store_true", help="print every entry")
    freeing = actions.add_parser("gc", help="remove entries, the least recently used first")
    freeing.add_argument("--older-than", type=_age, metavar="AGE", help="those unused for so long: 12h, 30d, 2w")
    freeing.add_argument("--max-size", type=byte_count, metavar="SIZE", help="until this much is left: 20GB, 0")
    freeing.add_argument("--unfinished", action="store_true", help="also checkpoints that a run could resume from")
    freeing.add_argument("--dry-run", action="store_true", help="only say what would be removed")
    for each in (listing, freeing):
        each.add_argument("cache", nargs="?", metavar="cache=DIR", help="unset: $FTPIPE_CACHE, else .ftpipe")
    options = parser.parse_args(arguments or ["ls"])
    root = user_path((options.cache or default_cache()).removeprefix("cache="))
    display = Display()
    if not (root.exists() or options.cache):
        display.info(f"There is no cache in {root}. To name another, add cache=DIR.")
        if options.action == "ls" and options.json:
            print("[]")
        return 0
    with explain_write_failures(root):
        if options.action == "ls":
            _list(root, list_cache(root, display), options.json)
        else:
            limits = {name: getattr(options, name) for name in ("older_than", "max_size", "unfinished", "dry_run")}
            free_cache(root, display, lambda item: print(printable(_line(item))), **limits)
    return 0


def _list(root: Path, items: list[Item], as_json: bool) -> None:
    items.sort(key=lambda item: -item.bytes)
    if as_json:
        fields = ("kind", "key", "bytes", "last_used", "in_use", "is_unfinished_training", "spec")
        entries = [{"path": str(item.path), **{name: getattr(item, name) for name in fields}} for item in items]
        print(json.dumps(entries))
        return
    print(printable(f"{root} holds {size(total_bytes(items))}.\n"))
    kinds = {item.kind: [other for other in items if other.kind == item.kind] for item in items}
    for kind, members in sorted(kinds.items(), key=lambda each: -total_bytes(each[1])):
        print(f"{size(total_bytes(members)):>10}  {kind} ({len(members):,})")
    print("\nThe largest:" if items else "", *(printable(_line(item)) for item in items[:_LARGEST]), sep="\n")


def _line(item: Item) -> str:
    idle = max(time.time() - item.last_used, 0)
    unit = next((unit for unit in "dh" if idle >= _SECONDS[unit]), "m")
    notes = [str(item.spec[key]) for key in ("method.name", "export.formats") if key in item.spec]
    if item.step is not None:
        notes.append(f"unfinished, at step {item.step:,}" if item.is_unfinished_training else f"step {item.step:,}")
    used = "in use" if item.in_use else f"used {idle // _SECONDS[unit]:.0f}{unit} ago"
    return printable(f"{size(item.bytes):>10}  {item.kind:<9} {item.key[:8]}  {used:<13} {', '.join(notes)}".rstrip())


def _age(text: str) -> float:
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?)([mhdw])", text)):
        raise ArgumentTypeError(f"{text} is not an age such as 90m, 12h, 30d or 2w")
    return float(match[1]) * _SECONDS[match[2]]
