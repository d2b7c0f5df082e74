"""Whether the file at a block's path is still the one that the block was mapped from."""

import os
import pickle
import re
from pathlib import Path

from procfeatures.compat.hf_dataset import Table
from procfeatures.hashing.objects import digest_table


def reopens_alike(block: Table) -> bool:
    """Whether opening the block's file again, as another process would, gives the same rows."""
    try:
        if is_still_mapped(block):
            return True
        reopened = pickle.loads(pickle.dumps(block))
        return digest_table(reopened.table) == digest_table(block.table)
    except (OSError, ValueError, LookupError):
        return False


def is_still_mapped(block: Table) -> bool:
    """Whether the block's memory maps the file that is now at its path.

    This reads none of the data. It needs Linux's /proc, and is False on other systems.
    """
    chunks = (chunk for column in block.table.columns for chunk in column.chunks[:1])
    addresses = [buffer.address for chunk in chunks for buffer in chunk.buffers() if buffer is not None and buffer.size]
    try:
        mappings = Path("/proc/self/maps").read_text(errors="surrogateescape")
        file = f"{os.stat(block.path).st_ino} +{re.escape(os.path.realpath(block.path))}"
    except OSError:
        return False
    own = rf"^(\w+)-(\w+) \S+ \S+ \S+ {file}$"
    spans = [(int(start, 16), int(stop, 16)) for start, stop in re.findall(own, mappings, re.MULTILINE)]
    return any(start <= address < stop for start, stop in spans for address in addresses)
