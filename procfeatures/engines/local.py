"""The local engine: getting the missing shards written by threads or by processes."""

import contextlib
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, Executor, ProcessPoolExecutor, ThreadPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from procfeatures.errors import ProcFeaturesError
from procfeatures.planning.probe import Probe
from procfeatures.store.shards import Job

Ranges = Sequence[tuple[int, int]]
Progress = Callable[[int], None]

_SHARD_BYTES = 1 << 30
_MOST_THREADS = 8  # Beyond this they mostly wait for the GIL, and each holds a chunk in memory.
_SECONDS_PER_THREAD = 0.15  # what a job must take to be worth one more thread

_worker = threading.local()


def rows_in(ranges: Ranges) -> int:
    return sum(stop - start for start, stop in ranges)


def split_ranges(gaps: Ranges, probe: Probe, pieces: int) -> list[tuple[int, int]]:
    """About `pieces` ranges of whole batches, or more if their files would be large."""
    rows = min(-(-rows_in(gaps) // pieces), _SHARD_BYTES / probe.row_bytes)
    size = int(-(-max(rows, 1) // probe.batch_size)) * probe.batch_size
    return [(first, min(first + size, stop)) for start, stop in gaps for first in range(start, stop, size)]


def run(job: Job, gaps: Ranges, probe: Probe, progress: Progress, num_proc: int | None) -> None:
    processes = (num_proc or 1) > 1
    workers = num_proc or _thread_count(job, rows_in(gaps) * probe.seconds)
    ranges = split_ranges(gaps, probe, 1 if workers == 1 else 6 * workers)
    if workers == 1:
        return _run_here(job, ranges, progress)
    context = _context()
    # The rows done of each range, then a flag that tells workers to stop. No lock, which a dying worker could hold.
    board: Any = context.RawArray("q", len(ranges) + 1) if processes else [0] * (len(ranges) + 1)
    workers = min(workers, len(ranges))
    with _processes(job, board, workers, context) if processes else _threads(job, board, workers) as pool:
        try:
            pending: Any = [pool.submit(_write, number, *span) for number, span in enumerate(ranges)]
            while pending:
                finished, pending = wait(pending, timeout=0.2, return_when=FIRST_EXCEPTION)
                for future in finished:
                    future.result()
                progress(sum(board[:-1]))
        except BrokenProcessPool as error:
            raise ProcFeaturesError(
                "A worker process died, perhaps killed for lack of memory. Finished shards are kept, and the same call "
                'resumes from them. A script that spawns workers needs the guard `if __name__ == "__main__":`.'
            ) from error
        finally:
            board[-1] = 1
            pool.shutdown(cancel_futures=True)


def _run_here(job: Job, ranges: Ranges, progress: Progress) -> None:
    done = 0

    def carry_on(rows: int) -> bool:
        progress(done + rows)
        return True

    for start, stop in ranges:
        job.write(start, stop, carry_on)
        done += stop - start


def refuse_while_spawning() -> None:
    """A spawned worker that runs its script's top level again would wait for ever on its parent's lock."""
    if getattr(multiprocessing.current_process(), "_inheriting", False):
        raise ProcFeaturesError('A script that spawns workers needs the guard `if __name__ == "__main__":`.')


def _thread_count(job: Job, seconds: float) -> int:
    if job.step.seed is not None:
        return 1  # The generators are global, and a user's function need not be thread-safe.
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # A Rust tokenizer uses every core by itself. A second thread only overlaps that with the Python around it.
    most = 2 if job.step.call.batched else _MOST_THREADS
    has_tokenizer = "text" in job.step.call.wrapped.parts
    return min(cores, most, 1 + int(seconds / _SECONDS_PER_THREAD / (8 if has_tokenizer else 1)))


def _write(number: int, start: int, stop: int) -> None:
    board = _worker.board

    def carry_on(rows: int) -> bool:
        board[number] = rows
        return not board[-1]

    if carry_on(0):
        _worker.job.write(start, stop, carry_on)


def _threads(job: Job, board: Any, count: int) -> Executor:
    # A tokenizer keeps each call's settings on itself, so threads cannot share one.
    shared = "text" not in job.step.call.wrapped.parts
    jobs = [job, *(job if shared else replace(job, step=job.step.private()) for _ in range(count - 1))]
    return ThreadPoolExecutor(count, "procfeatures", lambda: _start_worker(jobs.pop(), board))


def _start_worker(job: Job, board: Any) -> None:
    _worker.job, _worker.board = job, board


@contextlib.contextmanager
def _processes(job: Job, board: Any, count: int, context: Any) -> Iterator[Executor]:
    # A spawned worker gets the job through a file: the parent blocks for ever on a full pipe if the worker dies early.
    parcel = job.folder / f"{uuid.uuid4().hex}.partial"
    forks = context.get_start_method() == "fork"
    if not forks:
        parcel.write_bytes(pickle.dumps(job))
    before = os.environ.get("TOKENIZERS_PARALLELISM")
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # Its threads do not survive a fork either.
    try:
        yield ProcessPoolExecutor(count, context, _start_process, (job if forks else parcel, board))
    finally:
        parcel.unlink(missing_ok=True)
        os.environ.pop("TOKENIZERS_PARALLELISM")
        os.environ.update({} if before is None else {"TOKENIZERS_PARALLELISM": before})


def _start_process(job: Job | Path, board: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # On Ctrl-C the parent raises the flag, and workers commit and stop.
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    torch.set_num_threads(1)  # for good: the threads that the parent had are not here
    _start_worker(pickle.loads(job.read_bytes()) if isinstance(job, Path) else job, board)


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _context() -> Any:
    """The start method that the user chose, in `multiprocessing` or in the `multiprocess` that datasets uses."""
    modules = [module for name in ("multiprocessing", "multiprocess") if (module := sys.modules.get(name))]
    default = multiprocessing.get_all_start_methods()[0]
    chosen = [module.get_start_method(allow_none=True) for module in modules]
    return multiprocessing.get_context(next((method for method in chosen if method not in (None, default)), default))
