"""The Ray engine: the same ranges, written by Ray's tasks. Ray does the scheduling and the retries.

Ray is optional, so each function imports it.
"""

from __future__ import annotations

import os
import uuid
from itertools import islice
from typing import TYPE_CHECKING

from procfeatures.engines.base import COMMIT_SECONDS, Load, Progress, Work, split_ranges
from procfeatures.errors import ProcFeaturesError, cause

if TYPE_CHECKING:
    from ray import ObjectRef

_RETRIES = 5

# The work that this worker process last ran, so that the processor is fetched and unpickled once and not per shard.
_fetched: dict[str, Work] = {}


class RayEngine:
    """Making one connects to the cluster."""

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

        shipped = [ray.put(work)]  # Inside a list, Ray passes the reference and not the value.
        _check_nodes(work, shipped)
        waiting = iter(split_ranges(load, max(6 * _cpus(), int(load.seconds / COMMIT_SECONDS))))
        task = ray.remote(num_cpus=1, max_retries=_RETRIES)(_write)
        running: dict[ObjectRef, int] = {}
        failures: list[ProcFeaturesError] = []
        done = 0
        try:
            while True:
                # After a failure nothing new starts, and what is running is left to finish, so that its work is kept.
                room = 0 if failures else max(2 * _cpus() - len(running), 0)
                for start, stop in islice(waiting, room):
                    running[task.remote(shipped, start, stop)] = stop - start
                if not running:
                    break
                for finished in ray.wait(list(running), timeout=5)[0]:
                    rows = running.pop(finished)
                    if failure := _failure_of(finished):
                        failures.append(failure)
                    else:
                        done += rows
                    progress(done)
        finally:
            for unfinished in running:
                ray.cancel(unfinished)
        if failures:
            raise failures[0]


def _cpus() -> int:
    import ray

    return max(int(ray.cluster_resources().get("CPU", 1)), 1)


def _failure_of(task: ObjectRef) -> ProcFeaturesError | None:
    import ray

    try:
        return ray.get(task)
    except ray.exceptions.RayError as error:
        return ProcFeaturesError(f"Ray gave up on a shard. The same call resumes from the finished ones. {error}")


def _check_nodes(work: Work, shipped: list[ObjectRef]) -> None:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    token = work.folder / f"{uuid.uuid4().hex}.partial"
    token.touch()
    paths = [str(token), *work.source_files()]
    check = ray.remote(num_cpus=0)(_check)
    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    placed = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=True) for node in nodes]
    try:
        problems = ray.get([check.options(scheduling_strategy=place).remote(shipped, paths) for place in placed])
    except ray.exceptions.RayError as error:
        raise ProcFeaturesError(f"Ray's workers cannot run procfeatures. Install it on every node. {error}") from error
    finally:
        token.unlink(missing_ok=True)
    for node, problem in zip(nodes, problems, strict=True):
        if problem:
            raise ProcFeaturesError(f"The Ray node {node['NodeManagerHostname']} {problem}")


def _check(shipped: list[ObjectRef], paths: list[str]) -> str | None:
    advice = "must be on storage that every node mounts at the same absolute path."
    if not os.path.exists(paths[0]) or not os.access(os.path.dirname(paths[0]), os.W_OK):
        return f"cannot see or write {os.path.dirname(paths[0])}. cache_dir {advice}"
    if missing := [path for path in paths if not os.path.exists(path)]:
        return f"cannot see {missing[0]}. The source {advice}"
    try:
        _fetch(shipped)
    except Exception as error:
        return f"cannot load the processor or the function: {cause(error)}. Give it the driver's packages and modules."
    return None


def _fetch(shipped: list[ObjectRef]) -> Work:
    import ray

    name = shipped[0].hex()
    if name not in _fetched:
        _fetched.clear()
        _fetched[name] = ray.get(shipped[0])
    return _fetched[name]


def _write(shipped: list[ObjectRef], start: int, stop: int) -> ProcFeaturesError | None:
    """A refusal is returned and not raised, so that it reaches the driver as it is."""
    try:
        _fetch(shipped).write(start, stop, lambda rows: True)
    except ProcFeaturesError as error:
        return error
    return None
