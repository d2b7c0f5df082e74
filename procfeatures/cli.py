"""The command line: `procfeatures cache ls | verify | prune`."""

from __future__ import annotations

import argparse
import json
import re
import sys
import time
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import partial
from pathlib import Path

from procfeatures.cache import prune
from procfeatures.cache.paths import cache_root
from procfeatures.cache.prune import EntryInfo
from procfeatures.errors import ProcFeaturesError, size_text

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400, "mo": 30 * 86400, "y": 365 * 86400}
_BYTES = {unit + b: 1000**power for power, unit in enumerate(["", *"kmgt"]) for b in ("", "b")}
_BYTES |= {f"{unit}ib": 1024**power for power, unit in enumerate("kmgt", 1)}


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        return args.run(cache_root(args.cache_dir), args)
    except (ProcFeaturesError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("procfeatures")
    cache = parser.add_subparsers(required=True).add_parser("cache", help="see and free the stored results")
    commands = cache.add_subparsers(required=True)
    ls = commands.add_parser("ls", aliases=["list"], help="list the entries, the most recently used first")
    verify = commands.add_parser("verify", help="check every shard's checksum, and exit with 1 on damage")
    prune = commands.add_parser("prune", help="remove leftovers and the chosen entries, except those in use")
    for command, run in ((ls, _ls), (verify, _verify), (prune, _prune)):
        command.set_defaults(run=run)
        command.add_argument("names", nargs="*", metavar="NAME", help="an entry's name, or how it starts")
        command.add_argument("--cache-dir", help="as given to map_with_processor (default: datasets' cache folder)")
    ls.add_argument("--format", choices=["table", "json"], default="table")
    ls.add_argument("-q", "--quiet", action="store_true", help="print only the names")
    age = partial(_amount, units=_SECONDS, example="30d")
    size = partial(_amount, units=_BYTES, example="50GB")
    prune.add_argument("--older-than", type=age, metavar="AGE", help="entries unused for this long, such as 12h or 30d")
    prune.add_argument("--max-size", type=size, metavar="SIZE", help="the least recently used, down to this total")
    prune.add_argument("--dry-run", action="store_true", help="only show what would be removed")
    prune.add_argument("-y", "--yes", action="store_true", help="do not ask first")
    return parser


def _ls(root: Path, args: argparse.Namespace) -> int:
    listed = _named(root, args.names)
    if args.quiet:
        print("".join(f"{entry.folder.name}\n" for entry in listed), end="")
    elif args.format == "json":
        print(json.dumps(list(map(_record, listed)), indent=2))
    else:
        _print_table(listed)
        print(f"{_count(listed)} in {root}, {size_text(prune.size_together(listed))}.")
    return 0


def _verify(root: Path, args: argparse.Namespace) -> int:
    listed = _named(root, args.names)
    damaged = [path for entry in listed for path in prune.damaged_files(entry)]
    for path in damaged:
        print(f"{'Damaged' if path.exists() else 'Missing'}: {path}")
    outcome = "The next call that needs those rows makes them again." if damaged else "No shard is damaged."
    print(f"Verified {_count(listed)}. {outcome}")
    return 1 if damaged else 0


def _prune(root: Path, args: argparse.Namespace) -> int:
    listed = prune.entries(root) + (prune.uncached_leftovers() if args.cache_dir is None else [])
    named = {entry.folder for entry in _named(root, args.names)} if args.names else set()
    oldest = 0 if args.older_than is None else time.time() - args.older_than
    wanted = [entry for entry in listed if entry.folder in named or entry.last_use < oldest or entry.manifest is None]
    is_too_large = args.max_size is not None and prune.size_together(listed) > args.max_size
    candidates = listed if is_too_large else wanted
    for entry in candidates:
        if not entry.is_idle:
            print(f"{entry.folder.name} is in use, and stays.")
    chosen = [entry for entry in wanted if entry.is_idle]
    if args.max_size is not None:
        chosen += prune.entries_to_evict([entry for entry in listed if entry not in chosen], args.max_size)
    others = [entry.folder for entry in listed if entry.is_idle and entry not in chosen]
    stray = [path for folder in others for path in prune.stray_files(folder)]
    if not chosen and not stray:
        print("There is nothing to prune.")
        return 0
    _print_table(chosen)
    freed = prune.size_together(listed) - prune.size_together(entry for entry in listed if entry not in chosen)
    size = size_text(freed + prune.size_of(stray))
    print(f"{'Would remove' if args.dry_run else 'To remove'}: {_count(chosen)} and {len(stray)} stray files, {size}.")
    if args.dry_run:
        return 0
    if not args.yes and not _is_confirmed():
        print("Nothing was removed. Pass --yes to go ahead without being asked.")
        return 1
    removed = [entry for entry in chosen if prune.remove(entry.folder) is not None]
    swept = sum(map(prune.sweep, others))
    prune.forget_old_hashes(root)
    print(f"Removed {_count(removed)} and {swept} stray files.")
    return 0 if len(removed) == len(chosen) else 1


def _named(root: Path, names: Sequence[str]) -> list[EntryInfo]:
    """The entries whose names start with one of `names`, or all entries if there are no names."""
    listed = prune.entries(root)
    for name in names:
        if (count := sum(entry.folder.name.startswith(name) for entry in listed)) != 1 or not name:
            raise ProcFeaturesError(
                f"{count} entries in {root} start with {name!r}. `procfeatures cache ls` lists the names."
            )
    return [entry for entry in listed if not names or entry.folder.name.startswith(tuple(names))]


def _record(entry: EntryInfo) -> dict[str, object]:
    summary = {name: getattr(entry.manifest, name, None) for name in ("processor", "source", "rows")}
    last_use = datetime.fromtimestamp(entry.last_use).isoformat(" ", "minutes")
    return {"name": entry.folder.name, **summary, "size": entry.size, "state": entry.state, "last_use": last_use}


def _print_table(listed: Sequence[EntryInfo]) -> None:
    if not listed:
        return
    records = [{**_record(entry), "size": size_text(entry.size)} for entry in listed]
    lines = [[name.upper().replace("_", " ") for name in records[0]]]
    lines += [
        ["-" if cell is None else re.sub(r"[\x00-\x1f]", " ", str(cell)) for cell in each.values()] for each in records
    ]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())


def _count(listed: Sequence[EntryInfo]) -> str:
    return "1 entry" if len(listed) == 1 else f"{len(listed)} entries"


def _is_confirmed() -> bool:
    try:
        return input("Go ahead? [y/N] ").strip().lower() in ("y", "yes")
    except EOFError:
        return False


def _amount(text: str, units: Mapping[str, int], example: str) -> float:
    match = re.fullmatch(r"(\d+\.?\d*) ?([a-z]*)", text.strip().lower())
    if match is None or match[2] not in units:
        raise argparse.ArgumentTypeError(f"expected an amount such as {example}, found {text!r}")
    return float(match[1]) * units[match[2]]
