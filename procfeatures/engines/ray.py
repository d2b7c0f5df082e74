"""The Ray engine: ranges of rows are written by Ray tasks, and Ray does the scheduling.

Ray is optional, so each function imports it.
"""

from __future__ import annotations

import os
import socket
import uuid
from collections import Counter, deque
from typing import TYPE_CHECKING

import cloudpickle

from procfeatures.engines.base import COMMIT_SECONDS, Load, Progress, Ranges, Rows, Work, WorkerDied, split_ranges
from procfeatures.errors import ProcFeaturesError, TransientError, cause

if TYPE_CHECKING:
    from ray import ObjectRef

_RETRIES = 5

# The work that this worker process last ran, so that the processor is fetched and unpickled once and not per shard.
_fetched: dict[str, Work] = {}


class _OutOfMemory(TransientError):
    """Ray's memory monitor killed a task."""


class RayEngine:
    """Runs the work on a Ray cluster. Creating an instance connects to the cluster."""

    is_isolated = True

    def __init__(self) -> None:
        try:
            import ray
        except ImportError as error:
            raise ProcFeaturesError('engine="ray" needs Ray. Install procfeatures with its "ray" extra.') from error
        if not ray.is_initialized():
            if not os.environ.get("RAY_ADDRESS"):
                raise ProcFeaturesError(
                    'engine="ray" needs a cluster. Call ray.init(address="auto") or ray.init(address="host:6379") '
                    "first, or set RAY_ADDRESS."
                )
            ray.init()

    def run(self, work: Work, load: Load, progress: Progress) -> None:
        import ray

        token = work.folder / f"{uuid.uuid4().hex}.partial"
        token.touch()
        try:
            # Inside a list, Ray passes the reference and not the value.
            shipped = [ray.put((cloudpickle.dumps(work), [str(token), *work.source_files()]))]
            _check_nodes(shipped)
            _run_tasks(shipped, split_ranges(load, max(6 * _cpus(), int(load.seconds / COMMIT_SECONDS))), progress)
        finally:
            token.unlink(missing_ok=True)

    def survives(self, work: Rows, start: int, stop: int) -> bool:
        import ray

        try:
            ray.get(ray.remote(num_cpus=1, max_retries=0)(_attempt).remote(work, start, stop))
        except ray.exceptions.RayError as error:
            # Running out of memory may be caused by other jobs on the node, so it does not count against the rows.
            return isinstance(error, (ray.exceptions.RayTaskError, ray.exceptions.OutOfMemoryError))
        return True


def _run_tasks(shipped: list[ObjectRef], ranges: Ranges, progress: Progress) -> None:
    import ray

    # With any other max_retries, Ray would retry for ever a task that its memory monitor killed.
    task = ray.remote(num_cpus=1, max_retries=0)(_write)
    waiting = deque(ranges)
    tries = Counter(ranges)
    done = 0
    running: dict[ObjectRef, tuple[int, int]] = {}
    failures: list[ProcFeaturesError] = []
    try:
        # After a failure nothing new starts, and what is running is left to finish, so that its work is kept.
        while running or (waiting and not failures):
            if not failures:
                for _ in range(min(len(waiting), 2 * _cpus() - len(running))):
                    span = waiting.popleft()
                    running[task.remote(shipped, *span)] = span
            for finished in ray.wait(list(running), timeout=5)[0]:
                span = running.pop(finished)
                failure = _failure_of(finished, span)
                if failure is None:
                    done += span[1] - span[0]
                elif isinstance(failure, (WorkerDied, _OutOfMemory)) and tries[span] <= _RETRIES:
                    tries[span] += 1
                    waiting.append(span)
                else:
                    failures.append(failure)
                progress(done)
    finally:
        for unfinished in running:
            ray.cancel(unfinished)
    if failures:
        raise failures[0]


def _cpus() -> int:
    import ray

    return max(int(ray.cluster_resources().get("CPU", 1)), 1)


def _failure_of(task: ObjectRef, span: tuple[int, int]) -> ProcFeaturesError | None:
    import ray

    try:
        return ray.get(task)
    except ray.exceptions.OutOfMemoryError:
        return _OutOfMemory(
            f"Ray stopped rows {span[0]} to {span[1] - 1} for lack of memory, in {_RETRIES + 1} tries. That may be "
            "temporary, so they are not skipped. Give each CPU more memory, and make the same call again to resume."
        )
    except ray.exceptions.RayError as error:
        message = f"Ray gave up on a shard. The same call resumes from the finished ones. {error}"
        if isinstance(error, ray.exceptions.RayTaskError):
            return ProcFeaturesError(message)
        return WorkerDied(message, [span])


def _check_nodes(shipped: list[ObjectRef]) -> None:
    """Check that every node can do the work, before it starts. A node that joins later is checked by its first task."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    check = ray.remote(num_cpus=0, max_retries=0)(_write)
    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    placed = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=True) for node in nodes]
    try:
        problems = ray.get([check.options(scheduling_strategy=place).remote(shipped, 0, 0) for place in placed])
    except ray.exceptions.RayError as error:
        raise ProcFeaturesError(f"Ray's workers cannot run procfeatures. Install it on every node. {error}") from error
    for problem in problems:
        if problem is not None:
            raise problem


def _fetch(shipped: list[ObjectRef]) -> Work:
    """Fetch and unpickle the work, after checking that this node can reach the cache and the source."""
    import ray

    name = shipped[0].hex()
    node = f"The Ray node {socket.gethostname()}"
    if name in _fetched:
        return _fetched[name]
    advice = "must be on storage that every node mounts at the same absolute path."
    payload, (token, *sources) = ray.get(shipped[0])
    if not os.path.exists(token) or not os.access(os.path.dirname(token), os.W_OK):
        raise ProcFeaturesError(f"{node} cannot see or write {os.path.dirname(token)}. cache_dir {advice}")
    if missing := [path for path in sources if not os.path.exists(path)]:
        raise ProcFeaturesError(f"{node} cannot see {missing[0]}. The source {advice}")
    _fetched.clear()
    try:
        _fetched[name] = cloudpickle.loads(payload)
    except Exception as error:
        raise ProcFeaturesError(
            f"{node} cannot load the processor or the function: {cause(error)}. Give it the driver's packages and "
            "modules."
        ) from error
    return _fetched[name]


def _write(shipped: list[ObjectRef], start: int, stop: int) -> ProcFeaturesError | None:
    """Write a range of rows. An error is returned and not raised, so that it reaches the driver unwrapped."""
    try:
        _fetch(shipped).write(start, stop, lambda rows: True)
    except ProcFeaturesError as error:
        return error
    return None


def _attempt(work: Rows, start: int, stop: int) -> None:
    work.attempt(start, stop)
