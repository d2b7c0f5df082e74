"""`OtherWorkers`: finds that two workers give different outputs for one batch.

The first worker to make, say, the second entry in a dict posts the batch that made it. Each other worker processes that
batch too when it makes its own second entry. If the entries number classes, the two workers' outputs then differ,
whatever form the numbers take in them. The function gets only real rows, and only after their own worker has had them.
"""

from __future__ import annotations

import math
import os
import uuid
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import pyarrow as pa
import torch.utils.data

from procfeatures.compat.global_state import world_size
from procfeatures.hashing.objects import captured_by, digest_table
from procfeatures.hashing.repeats import repeats
from procfeatures.transform.state.plain_data import have_other_values
from procfeatures.transform.state.posts import Board, Post, Spans
from procfeatures.transform.state.rerun import Outcome, Rerun
from procfeatures.transform.state.shared_values import shared_digests
from procfeatures.transform.state.unwatched_state import may_have_changed_a_store
from procfeatures.transform.user_code import UserCode

# This many new entries of a collection are compared, and later ones whenever their number has doubled.
_FIRST_ENTRIES = 32
# If the function may change something that we cannot watch, these calls are compared too.
_COMPARED_CALLS = frozenset({8, 128, 2048})
# Spans are named by these, or by the number of a holder.
_CALLS = "calls"
_STORES = "stores"
# These limits are for one worker.
_MOST_BATCHES = 100
_MOST_POSTED_BYTES = 1 << 26
_POSTS_FOR_A_SPAN = 3
# A function whose code has names from both sets may seed a generator for each worker, and so differ on purpose.
_ASKS_FOR_ITS_WORKER = frozenset({"get_worker_info", "get_rank"})
_SEEDS = frozenset({"seed", "manual_seed", "Random", "RandomState", "default_rng"})
# How often this rank has made each call of `map_with_processor`. The posts of an earlier one may be out of date.
_TIMES_MADE: Counter[str] = Counter()


@dataclass
class _Progress:
    """What one process has done. A rank's workers start anew, whatever the rank itself has read."""

    process: int = field(default_factory=os.getpid)
    rows: int = 0
    compared_batches: int = 0
    posted_bytes: int = 0
    has_stopped: bool = False


class OtherWorkers:
    """The probe makes one for each split. `probed` are some of its batches, and `rows` is the split's length, if any.

    A training loop may change what the function reads, and earlier posts are then out of date. So a worker that lasts
    for several epochs takes part only in its first, and only until it sees such a change. A post counts only while the
    function's shared memory is as it was.
    """

    def __init__(self, code: UserCode, processor: object, probed: Sequence[pa.Table], rows: int | None) -> None:
        self._board = Board(_topic_of_ranks(code, processor, probed) if world_size() > 1 else uuid.uuid4().hex)
        self._maker = os.getpid()
        self._should_agree = not (code.captured.names & _ASKS_FOR_ITS_WORKER and code.captured.names & _SEEDS)
        self._counts_calls = self._should_agree and may_have_changed_a_store(code)
        self._counts: Counter[str] = Counter()
        self._compared: set[Path] = set()
        self._rows_in_an_epoch = math.inf if rows is None else rows
        self._progress = _Progress()

    def are_compared(self) -> bool:
        """Whether this process has others to compare with, and is still doing so."""
        process = os.getpid()
        if not self._should_agree or (process == self._maker and world_size() == 1):
            return False
        if self._progress.process != process:
            self._progress = _Progress()
        progress = self._progress
        worker = torch.utils.data.get_worker_info()
        processes = world_size() * (1 if worker is None else worker.num_workers)
        has_had_its_share = progress.rows * processes >= self._rows_in_an_epoch
        return not (has_had_its_share or progress.has_stopped or progress.compared_batches >= _MOST_BATCHES)

    def note_outside_change(self) -> None:
        """One that came before this process's first batch does not matter."""
        self._progress.has_stopped |= self._progress.rows > 0

    def count(self, gained: Mapping[int, int]) -> None:
        """`gained` says how many entries some holders have gained."""
        self._counts.update({str(number): count for number, count in gained.items()})

    def count_a_call(
        self, rows: int, gained: Mapping[int, int], indexes: Collection[int], has_filled_a_store: bool
    ) -> Spans:
        """Return the new entries to compare. Only the holders in `indexes` may number theirs."""
        if self._progress.has_stopped:
            return {}
        self._progress.rows += rows
        self.count(gained)
        self._counts[_CALLS] += 1
        new = {str(number): gained[number] for number in indexes}
        if has_filled_a_store:
            self._counts[_STORES] += 1
            new[_STORES] = 1
        spans = {}
        for name, count in new.items():
            after = self._counts[name]
            before = after - count
            if before < _FIRST_ENTRIES or before.bit_length() < after.bit_length():
                spans[name] = before, after
        if self._counts_calls and (calls := self._counts[_CALLS]) in _COMPARED_CALLS:
            spans[_CALLS] = calls - 1, calls
        return spans

    def differing_column(self, rerun: Rerun, spans: Spans) -> str | None:
        """`rerun` has the batch that made these entries."""
        self._progress.compared_batches += 1
        with suppress(OSError):  # The disk may be full.
            posts = self._board.posts_of_others()
            if not all(any(_covers(post, name, after) for post in posts) for name, (_, after) in spans.items()):
                self._post(rerun, spans)
                # Of two workers that post at the same time, at least one now finds the other's post.
                posts = self._board.posts_of_others()
            for post in self._to_compare(posts, spans):
                if columns := _differing_columns(rerun, post):
                    return min(columns)
        return None

    def _post(self, rerun: Rerun, spans: Spans) -> None:
        if self._progress.posted_bytes > _MOST_POSTED_BYTES:
            return
        before = shared_digests(rerun.code.function)
        first = rerun()
        between = shared_digests(rerun.code.function)
        steady = {name: first.columns[name] for name in _same_columns(first, rerun())}
        values = zip(before, between, shared_digests(rerun.code.function), strict=False)
        shared = [None if old != middle != new else old for old, middle, new in values]
        with suppress(pa.ArrowInvalid):  # The columns differ in length, which the pipeline will report.
            self._progress.posted_bytes += self._board.post(spans, shared, rerun.table, pa.table(steady))

    def _to_compare(self, posts: Sequence[Post], spans: Spans) -> list[Post]:
        chosen = []
        for name, (before, after) in spans.items():
            unread = [post for post in posts if name in post.spans and post.path not in self._compared]
            overlapping = [post for post in unread if post.spans[name][0] < after and before < post.spans[name][1]]
            chosen += sorted(overlapping, key=lambda post: post.spans[name])[:_POSTS_FOR_A_SPAN]
            self._compared.update(post.path for post in chosen)
        return chosen


def _differing_columns(own: Rerun, post: Post) -> set[str]:
    # The function may write a file for each row, which two workers must not do at once.
    with post.lock():
        rows, posted = post.rows_and_outputs()
        rerun = replace(own, table=rows)
        if not _other_columns(rerun(), posted):
            return set()
        # Like the posted outputs, these come from a call that finds its entries.
        usual = rerun()
        columns = _other_columns(usual, posted) - _constant_columns(usual, own())
        for _ in repeats():
            if not columns:
                break
            columns &= _same_columns(usual, rerun())
    values = zip(post.shared, shared_digests(own.code.function), strict=False)
    return columns if all(posted in (None, present) for posted, present in values) else set()


def _topic_of_ranks(code: UserCode, processor: object, probed: Sequence[pa.Table]) -> str:
    """Ranks with different sources must not swap rows, since a memo's keys may be unique only within a source."""
    job = [os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT")]
    call = captured_by([job, code.captured.digest, processor, list(map(digest_table, probed))]).digest
    _TIMES_MADE[call] += 1
    return f"{call} {_TIMES_MADE[call]}"


def _covers(post: Post, name: str, entry: int) -> bool:
    before, after = post.spans.get(name, (0, 0))
    return before < entry <= after


def _same_columns(first: Outcome, second: Outcome) -> set[str]:
    return {name for name, digest in first.digests.items() if second.digests.get(name) == digest}


def _other_columns(outcome: Outcome, posted: pa.Table) -> set[str]:
    both = outcome.columns.keys() & set(posted.column_names)
    return {name for name in both if have_other_values(outcome.columns[name], posted[name].combine_chunks())}


def _constant_columns(first: Outcome, second: Outcome) -> set[str]:
    """Those with one value in all rows of both batches. They number no classes, but may hold the process's id."""
    constant = set()
    for name, column in first.columns.items():
        cells = [*column, *second.columns.get(name, ())]
        if all(cell == cells[0] for cell in cells):
            constant.add(name)
    return constant
