"""The local engine: getting ranges of rows written by threads or by processes."""

import contextlib
import ctypes
import multiprocessing
import os
import pickle
import signal
import sys
import threading
from collections.abc import Iterator, MutableSequence
from concurrent.futures import FIRST_EXCEPTION, Executor, ProcessPoolExecutor, ThreadPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from multiprocessing.context import BaseContext
from typing import cast

import torch

from procfeatures.compat.global_state import is_main_thread
from procfeatures.engines import machine
from procfeatures.engines.base import Load, Progress, Ranges, Rows, Work, WorkerDied, split_ranges
from procfeatures.errors import ProcFeaturesError

#: Progress that workers share with the parent: for each range the rows done, or -1 before it starts, and at the end a
#: flag that tells workers to stop. It has no lock, because a worker could die while holding one.
Board = MutableSequence[int]

_DIED = (
    "A worker process died, perhaps killed for lack of memory. Finished shards are kept, and the same call resumes "
    'from them. A script that spawns workers needs the guard `if __name__ == "__main__":`.'
)

_THREADS_THAT_SCALE = 2  # More than these spend much of their time waiting for the GIL.
_SECONDS_PER_PROCESS = 1.5  # Start one process for each this many seconds of estimated work.
_PROCESS_BYTES = 400e6
_ROWS_IN_MEMORY = 10

_worker = threading.local()


@dataclass(frozen=True)
class LocalEngine:
    #: The number of processes. None chooses between threads and processes.
    num_proc: int | None

    @property
    def is_isolated(self) -> bool:
        return self.num_proc not in (None, 1)

    def run(self, work: Work, load: Load, progress: Progress) -> None:
        processes = _process_count(load) if self.num_proc is None else self.num_proc
        workers = _thread_count(load) if processes is None else processes
        if workers == 1:
            _run_here(work, split_ranges(load, 1), progress)
            return
        ranges = split_ranges(load, 6 * workers)
        start_pool = _threads if processes is None else _processes
        with start_pool(work, len(ranges) + 1, min(workers, len(ranges))) as (pool, board):
            try:
                _run_in(pool, board, ranges, progress)
            except BrokenProcessPool as error:
                started = [
                    (start + done, stop) for (start, stop), done in zip(ranges, board, strict=False) if done >= 0
                ]
                raise WorkerDied(_DIED, [(at, min(at + load.batch_size, stop)) for at, stop in started]) from error

    def survives(self, work: Rows, start: int, stop: int) -> bool:
        with _processes(work, 1, 1) as (pool, _), pool:
            return not isinstance(pool.submit(_attempt, start, stop).exception(), BrokenProcessPool)


def refuse_while_spawning() -> None:
    """Refuse to run in a spawned worker that is importing its script. It would wait for ever on its parent's lock."""
    if getattr(multiprocessing.current_process(), "_inheriting", False):
        raise ProcFeaturesError('A script that spawns workers needs the guard `if __name__ == "__main__":`.')


def _thread_count(load: Load) -> int:
    return 1 if load.threads == 1 else min(machine.cores(), load.threads)


def _process_count(load: Load) -> int | None:
    """How many processes to start when `num_proc` is not given.

    None if threads do as well, or if it is not safe to start processes that the user did not ask for. Only fork is
    safe, because any other start method would run the user's script again.
    """
    if load.seconds < 2 * _SECONDS_PER_PROCESS:  # Finding the machine's limits would be a large part of a short job.
        return None
    if not load.may_fork or sys.platform != "linux" or _context().get_start_method() != "fork":
        return None
    if multiprocessing.current_process().daemon or not is_main_thread():
        return None
    if torch.cuda.is_initialized():  # A forked process cannot use CUDA once its parent has.
        return None
    fitting = machine.memory() / 2 / (_PROCESS_BYTES + _ROWS_IN_MEMORY * load.row_bytes)
    count = int(min(machine.cores(), load.seconds / _SECONDS_PER_PROCESS, fitting))
    return count if count > min(load.threads, _THREADS_THAT_SCALE) else None


def _run_here(work: Work, ranges: Ranges, progress: Progress) -> None:
    done = 0

    def carry_on(rows: int) -> bool:
        progress(done + rows)
        return True

    for start, stop in ranges:
        work.write(start, stop, carry_on)
        done += stop - start


def _run_in(pool: Executor, board: Board, ranges: Ranges, progress: Progress) -> None:
    board[:-1] = [-1] * len(ranges)
    try:
        pending = {pool.submit(_write, number, *span) for number, span in enumerate(ranges)}
        while pending:
            finished, pending = wait(pending, timeout=0.2, return_when=FIRST_EXCEPTION)
            for future in finished:
                future.result()
            progress(sum(max(done, 0) for done in board[:-1]))
    finally:
        board[-1] = 1
        pool.shutdown(cancel_futures=True)


def _write(number: int, start: int, stop: int) -> None:
    board = _worker.board

    def carry_on(rows: int) -> bool:
        board[number] = rows
        return not board[-1]

    if carry_on(0):
        _worker.work.write(start, stop, carry_on)


def _attempt(start: int, stop: int) -> None:
    _worker.work.attempt(start, stop)


def _start_worker(work: Rows, board: Board) -> None:
    _worker.work = work
    _worker.board = board


@contextlib.contextmanager
def _threads(work: Work, places: int, count: int) -> Iterator[tuple[Executor, Board]]:
    board = [0] * places
    copies = [work, *(work.for_another_thread() for _ in range(count - 1))]
    yield ThreadPoolExecutor(count, "procfeatures", lambda: _start_worker(copies.pop(), board)), board


@contextlib.contextmanager
def _processes(work: Rows, places: int, count: int) -> Iterator[tuple[Executor, Board]]:
    if multiprocessing.current_process().daemon:
        raise ProcFeaturesError(
            "num_proc cannot start processes from a worker, such as a DataLoader's. Leave it out, or map beforehand."
        )
    context = _context()
    board = cast(Board, context.RawArray("q", places))
    # A spawned worker gets its work through shared memory. A file would be left behind after a kill, with any secret
    # that the function holds. With a pipe, the parent would block for ever if the worker died before emptying it.
    payload: Rows | ctypes.Array = work
    if context.get_start_method() != "fork":
        pickled = pickle.dumps(work)
        payload = context.RawArray("c", len(pickled))
        payload.raw = pickled
    before = os.environ.get("TOKENIZERS_PARALLELISM")
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # The tokenizer's threads do not survive a fork.
    try:
        yield ProcessPoolExecutor(count, context, _start_process, (payload, board)), board
    finally:
        del os.environ["TOKENIZERS_PARALLELISM"]
        if before is not None:
            os.environ["TOKENIZERS_PARALLELISM"] = before


def _start_process(work: Rows | ctypes.Array, board: Board) -> None:
    # Ctrl-C reaches every process. Only the parent acts on it: it sets the stop flag, and each worker then finishes
    # its batch and commits its shard.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # A parent that is killed cannot set that flag, so a thread exits the worker when the parent dies.
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    # A fork does not copy torch's threads, and an operation that waited for them would hang. So never use them here.
    torch.set_num_threads(1)
    _start_worker(pickle.loads(work.raw) if isinstance(work, ctypes.Array) else work, board)


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _context() -> BaseContext:
    """The start method that the user chose, in `multiprocessing` or in the `multiprocess` that datasets uses."""
    other = sys.modules.get("multiprocess")
    theirs = None if other is None else other.get_start_method(allow_none=True)
    ours = multiprocessing.get_start_method(allow_none=True)
    default = multiprocessing.get_all_start_methods()[0]
    # Each library records its default as if the user had chosen it once it is used, and the default of `multiprocess`
    # is fork even on macOS.
    if ours in (None, default) and theirs not in (None, "fork"):
        return multiprocessing.get_context(theirs)
    return multiprocessing.get_context(default if ours is None else ours)
