"""Show what takes the cache's space, or free some. No finished run needs the cache."""

import json
import re
import time
from argparse import ArgumentTypeError, Namespace
from pathlib import Path

from ftpipe.cli.arguments import byte_count, subcommand_parser
from ftpipe.pipeline.errors import InputError, explain_write_failures
from ftpipe.pipeline.inventory import Item, items_in, removal_order, remove_leftovers, remove_together
from ftpipe.pipeline.reporting import count, size
from ftpipe.pipeline.store import Store, default_cache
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
    options = parser.parse_args(arguments)
    root = Path((options.cache or default_cache()).removeprefix("cache=")).expanduser()
    if not (root / "store.json").is_file():
        if root.exists() or options.cache:
            raise InputError(f"{root} is not a cache of ftpipe's: it has no store.json. Name one with cache=DIR.")
        Display().info(f"There is no cache in {root}. To name another, add cache=DIR.")
        print("[]\n" * getattr(options, "json", False), end="")
        return 0
    with explain_write_failures(root):
        # Refuses a format that this release does not know.
        Store(root, Display())
        (_list if options.action == "ls" else _free)(root, items_in(root), options)
    return 0


def _list(root: Path, items: list[Item], options: Namespace) -> None:
    items.sort(key=lambda item: -item.bytes)
    if options.json:
        facts = ("kind", "key", "bytes", "last_used", "in_use", "is_unfinished_training", "spec")
        print(json.dumps([{"path": str(item.path), **{name: getattr(item, name) for name in facts}} for item in items]))
        return
    print(printable(f"{root} holds {size(_total(items))}.\n"))
    kinds = {item.kind: [other for other in items if other.kind == item.kind] for item in items}
    for kind, members in sorted(kinds.items(), key=lambda each: -_total(each[1])):
        print(f"{size(_total(members)):>10}  {kind} ({len(members):,})")
    print("\nThe largest:" if items else "", *map(_line, items[:_LARGEST]), sep="\n")


def _free(root: Path, items: list[Item], options: Namespace) -> None:
    if options.older_than is None and options.max_size is None:
        raise InputError("Say how much to free: --older-than 30d, --max-size 20GB, or --max-size 0 for all.")
    left, now = {item.path: item for item in items}, time.time()

    def is_too_large() -> bool:
        return options.max_size is not None and _total(list(left.values())) > options.max_size

    def is_old(item: Item) -> bool:
        return options.older_than is not None and now - item.last_used >= options.older_than

    for group in removal_order(items, unfinished=options.unfinished):
        group = [item for item in group if item.path in left]
        if group and (all(map(is_old, group)) or is_too_large()) and (options.dry_run or remove_together(group)):
            for item in group:
                print(_line(left.pop(item.path)))
    if not options.dry_run:
        remove_leftovers(root)
    kept, say = list(left.values()), Display().info
    freed = size(_total(items) - _total(kept))
    say(f"{'Would free' if options.dry_run else 'Freed'} {freed}, leaving {size(_total(kept))}.")
    spared = [item for item in kept if is_too_large() or is_old(item)]
    if busy := [item for item in spared if item.in_use]:
        say(f"Running commands use {size(_total(busy))} of that.")
    if unfinished := [item for item in spared if item.is_unfinished_training and not item.in_use]:
        what = f"{count(len(unfinished), 'unfinished training')} of {size(_total(unfinished))}"
        say(f"Spared {what}, which the same command would resume. To remove that too, add --unfinished.")


def _line(item: Item) -> str:
    idle = max(time.time() - item.last_used, 0)
    unit = next((unit for unit in "dh" if idle >= _SECONDS[unit]), "m")
    notes = [str(item.spec[key]) for key in ("method.name", "export.formats") if key in item.spec]
    if item.step is not None:
        notes.append(f"{'unfinished, at ' * item.is_unfinished_training}step {item.step:,}")
    used = "in use" if item.in_use else f"used {idle // _SECONDS[unit]:.0f}{unit} ago"
    return printable(f"{size(item.bytes):>10}  {item.kind:<9} {item.key[:8]}  {used:<13} {', '.join(notes)}".rstrip())


def _total(items: list[Item]) -> int:
    return sum(item.bytes for item in items)


def _age(text: str) -> float:
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?)([mhdw])", text)):
        raise ArgumentTypeError(f"{text} is not an age such as 90m, 12h, 30d or 2w")
    return float(match[1]) * _SECONDS[match[2]]
