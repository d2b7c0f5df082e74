"""`OtherWorkers`: finds that two workers give different outputs for one batch.

The first worker to make, say, the second entry in a dict posts the batch that made it. Each other worker processes that
batch too when it makes its own second entry. If the entries number classes, the two workers' outputs then differ.
This edits no state, and needs no idea of how the function keeps its entries or shows them in the outputs.
"""

from __future__ import annotations

import io
import os
import time
import uuid
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pyarrow as pa

from procfeatures.compat.global_state import world_size
from procfeatures.hashing.objects import captured_by, digest_table
from procfeatures.hashing.repeats import repeats
from procfeatures.transform.state.own_memory import may_change_unwatched_state
from procfeatures.transform.state.plain_data import are_alike_columns
from procfeatures.transform.state.posts import Board, Post, Spans, read_tables, write_tables
from procfeatures.transform.state.rerun import Outcome, Rerun
from procfeatures.transform.user_code import UserCode

_CONTROL_ROWS = 8
# This many changes of each kind are compared, and later ones whenever their number has doubled.
_FIRST_CHANGES = 32
# For each kind, the first comparisons may take this long and then this share of the function's time. So may the later.
_FREE_SECONDS = 0.05
_SHARE_OF_TIME = 0.02
_POSTS_FOR_A_KIND = 3
_MOST_POSTED_BYTES = 1 << 26
# If the function changes something that we cannot watch, every call counts as a change of this kind.
_CALLS = "calls"


class OtherWorkers:
    """The probe makes one for each split, and passes some of the batches that it has processed as `probed`.

    These are the control. All workers have seen them in the same order, so a column that differs for them depends on
    something other than earlier batches, such as the worker's id or the time, and is not compared.
    """

    def __init__(self, code: UserCode, processor: object, probed: Sequence[pa.Table]) -> None:
        self._controls: list[pa.Table] = []
        for table in probed:
            if sum(map(len, self._controls)) < _CONTROL_ROWS:
                self._controls.append(_copy_of(table))
        self._board = Board(_topic_of_ranks(code, processor, probed) if world_size() > 1 else uuid.uuid4().hex)
        self._maker = os.getpid()
        self._counts_calls = may_change_unwatched_state(code)
        self._has_state = self._counts_calls or bool(code.effects.changes)
        self._to_catch_up: list[pa.Table] = []
        self._counts: Counter[str] = Counter()
        self._compared: set[Path] = set()
        self._seconds_in_calls = 0.0
        #: By the kind of change, and whether it was one of the first.
        self._seconds_spent: defaultdict[tuple[str, bool], float] = defaultdict(float)
        self._posted_bytes = 0

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_to_catch_up": self._controls if self._has_state else []}

    def may_exist(self) -> bool:
        return os.getpid() != self._maker or world_size() > 1

    def batches_to_catch_up(self) -> list[pa.Table]:
        """A spawned worker that imports the function lacks what the probe left in it, and so processes these first."""
        batches = self._to_catch_up
        self._to_catch_up = []
        return batches

    def count(self, changes: Mapping[str, int]) -> Spans:
        """`changes` says how many changes of each kind there have been since the last call of this method."""
        self._counts.update(changes)
        return {kind: (self._counts[kind] - number, self._counts[kind]) for kind, number in changes.items()}

    def due(self, changes: Mapping[str, int], seconds: float) -> Spans:
        """Count the changes of a call that took this long, and return those that should be compared."""
        self._seconds_in_calls += seconds
        allowed = _FREE_SECONDS + _SHARE_OF_TIME * self._seconds_in_calls
        due = {}
        for kind, (before, after) in self.count({**changes, _CALLS: 1} if self._counts_calls else changes).items():
            is_early = before < _FIRST_CHANGES
            has_doubled = before.bit_length() < after.bit_length()
            if (is_early or has_doubled) and self._seconds_spent[kind, is_early] < allowed:
                due[kind] = before, after
        return due

    def disagree(self, rerun: Rerun, spans: Spans) -> bool:
        """`rerun` has the batch that made these changes."""
        started = time.monotonic()
        disagree = False
        # The disk may be full, or the folder may be on another machine.
        with suppress(OSError):
            posts = list(self._board.posts_of_others())
            if not all(any(_covers(post, kind, span[1]) for post in posts) for kind, span in spans.items()):
                self._post(rerun, spans)
                # Of two workers that post at the same time, at least one now finds the other's post.
                posts = list(self._board.posts_of_others())
            disagree = any(self._comes_out_differently(rerun, post) for post in self._to_compare(posts, spans))
        for kind, (before, _) in spans.items():
            self._seconds_spent[kind, before < _FIRST_CHANGES] += time.monotonic() - started
        return disagree

    def _post(self, rerun: Rerun, spans: Spans) -> None:
        if self._posted_bytes > _MOST_POSTED_BYTES:
            return
        first = rerun()
        controls = self._control_hashes(rerun)
        steady = _same_columns(first, rerun())
        with suppress(pa.ArrowInvalid):  # The columns differ in length, which the pipeline will report.
            outputs = pa.table({name: first.columns[name] for name in steady})
            self._posted_bytes += self._board.post(spans, controls, rerun.table, outputs)

    def _to_compare(self, posts: Sequence[Post], spans: Spans) -> list[Post]:
        chosen = []
        for kind, (before, after) in spans.items():
            of_the_kind = [post for post in posts if kind in post.spans and post.path not in self._compared]
            overlapping = [post for post in of_the_kind if post.spans[kind][0] < after and before < post.spans[kind][1]]
            chosen += sorted(overlapping, key=lambda post: post.spans[kind])[:_POSTS_FOR_A_KIND]
            self._compared.update(post.path for post in chosen)
        return chosen

    def _comes_out_differently(self, own: Rerun, post: Post) -> bool:
        # The function may write a file for each row, which two workers must not do at once.
        with post.lock():
            rows, outputs = post.rows_and_outputs()
            rerun = replace(own, table=rows)
            if not _other_columns(rerun(), outputs):
                return False
            # Like the posted outputs, these come from a call that finds its entries.
            usual = rerun()
            controls = self._control_hashes(own)
            columns = {name for name in _other_columns(usual, outputs) if name in controls}
            columns = {name for name in columns if controls[name] == post.controls.get(name)}
            for _ in repeats():
                if not columns:
                    break
                columns &= _same_columns(usual, rerun())
            return bool(columns)

    def _control_hashes(self, rerun: Rerun) -> dict[str, list[str]]:
        hashes = defaultdict(list)
        for table in self._controls:
            for name, digest in replace(rerun, table=table)().digests.items():
                hashes[name].append(digest)
        return dict(hashes)


def _topic_of_ranks(code: UserCode, processor: object, probed: Sequence[pa.Table]) -> str:
    """Ranks with different sources must not swap rows, since a memo's keys may be unique only within a source."""
    job = [os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT")]
    return captured_by([job, code.captured.digest, processor, list(map(digest_table, probed))]).digest


def _copy_of(table: pa.Table) -> pa.Table:
    """A slice would be pickled with all the rows of the table that it was cut from."""
    file = io.BytesIO()
    write_tables(file, [table])
    file.seek(0)
    return read_tables(file, 1)[0]


def _covers(post: Post, kind: str, number: int) -> bool:
    before, after = post.spans.get(kind, (0, 0))
    return before < number <= after


def _same_columns(first: Outcome, second: Outcome) -> set[str]:
    return {name for name, digest in first.digests.items() if second.digests.get(name) == digest}


def _other_columns(outcome: Outcome, posted: pa.Table) -> set[str]:
    both = outcome.columns.keys() & set(posted.column_names)
    return {name for name in both if not are_alike_columns(outcome.columns[name], posted[name].combine_chunks())}
