"""Borrowing finished rows where they lie. An entry owns a hard link to each file that it borrows from."""

from __future__ import annotations

import os
import uuid
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from procfeatures.store.shards import Shard, checksum_in

# Smaller rows are quick to copy, and a borrowed one may be an Arrow chunk of its own for every later step to handle.
_LEAST_ROW_BYTES = 128 << 10
_LEAST_SHARE_USED = 0.5  # A link keeps a whole file.


def has_large_rows(lender: Shard) -> bool:
    return lender.about.records[0] >= _LEAST_ROW_BYTES * lender.own_rows


def link(lender: Path, folder: Path) -> str | None:
    """The name of `lender` in `folder`. None where the file system, or the file's owner, allows no link."""
    path, temporary = folder / f"lent-{checksum_in(lender)}.arrow", folder / f"{uuid.uuid4().hex}.partial"
    try:
        if not (path.exists() and path.samefile(lender)):
            os.link(lender, temporary)
            os.replace(temporary, path)
            temporary.unlink(missing_ok=True)  # It stays if another worker has just made the same link.
    except OSError:
        return None
    return path.name


def are_worth_keeping(shards: Sequence[Shard]) -> bool:
    """Whether a whole result uses enough of the files that it borrows from."""
    borrowed: Counter[Path] = Counter()
    for shard in shards:
        for _, name, _, count in shard.about.loans:
            borrowed[shard.path.with_name(name)] += count
    lenders = list(filter(None, map(Shard.read, borrowed)))
    used = sum(min(borrowed[lender.path], lender.own_rows) for lender in lenders)
    return used >= _LEAST_SHARE_USED * sum(lender.own_rows for lender in lenders)
