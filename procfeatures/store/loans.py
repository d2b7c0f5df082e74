"""Borrowing finished rows where they lie. An entry owns a hard link to each file that it borrows from."""

from __future__ import annotations

import os
import uuid
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from procfeatures.store.shards import Shard, checksum_in

# A link keeps a whole file, and each run of borrowed rows is one more Arrow chunk for every later step to handle.
_LEAST_SHARE_USED, _LEAST_RUN_BYTES = 0.5, 128 << 10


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
    """Whether the loans of a whole result are better than copies."""
    loans = [(shard.path.with_name(name), count) for shard in shards for _, name, _, count in shard.about.loans]
    borrowed: Counter[Path] = Counter()
    for path, count in loans:
        borrowed[path] += count
    sizes = {path: path.stat().st_size for path in borrowed}
    used = 0.0
    for lender in filter(None, map(Shard.read, borrowed)):
        used += sizes[lender.path] * min(1, borrowed[lender.path] / lender.own_rows)
    return used >= max(_LEAST_SHARE_USED * sum(sizes.values()), _LEAST_RUN_BYTES * len(loans))
