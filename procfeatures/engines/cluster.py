"""The Ray engine: the same shards, written by Ray's tasks. Ray does the scheduling and the retries."""

import os
import uuid
from itertools import islice
from typing import Any

from procfeatures.engines.local import Progress, Ranges, rows_in, split_ranges
from procfeatures.errors import ProcFeaturesError, cause
from procfeatures.planning.probe import Probe
from procfeatures.store.shards import COMMIT_SECONDS, Job

_RETRIES = 5
_ROWS_CHECKED = 16

# The job that this worker process last ran, so that the processor is fetched and unpickled once and not per shard.
_jobs: dict[str, Job] = {}


def connect() -> Any:
    try:
        import ray
    except ImportError as error:
        raise ProcFeaturesError('engine="ray" needs Ray. Install procfeatures with its "ray" extra.') from error
    if not ray.is_initialized():
        if not os.environ.get("RAY_ADDRESS"):
            raise ProcFeaturesError(
                'engine="ray" needs a cluster. Call ray.init(address="auto") or ray.init(address="host:6379") first, '
                "or set RAY_ADDRESS."
            )
        ray.init()
    return ray


def run(job: Job, gaps: Ranges, probe: Probe, progress: Progress) -> None:
    ray = connect()
    shipped = [ray.put(job)]  # Inside a list, Ray passes the reference and not the value.
    _check_nodes(ray, job, shipped)
    seconds = rows_in(gaps) * probe.seconds
    waiting = iter(split_ranges(gaps, probe, max(6 * _cpus(ray), int(seconds / COMMIT_SECONDS))))
    task = ray.remote(num_cpus=1, max_retries=_RETRIES)(_write)
    running: dict[Any, int] = {}
    done, failure = 0, None
    try:
        while True:
            # After a failure nothing new starts, and what is running is left to finish, so that its work is kept.
            for start, stop in () if failure else islice(waiting, max(2 * _cpus(ray) - len(running), 0)):
                running[task.remote(shipped, start, stop)] = stop - start
            if not running:
                break
            for finished in ray.wait(list(running), timeout=5)[0]:
                rows, error = running.pop(finished), _outcome(ray, finished)
                failure, done = failure or error, done + (0 if error else rows)
                progress(done)
    finally:
        for unfinished in running:
            ray.cancel(unfinished)
    if failure:
        raise failure


def _cpus(ray: Any) -> int:
    return max(int(ray.cluster_resources().get("CPU", 1)), 1)


def _outcome(ray: Any, reference: Any) -> ProcFeaturesError | None:
    try:
        return ray.get(reference)
    except ray.exceptions.RayError as error:
        return ProcFeaturesError(f"Ray gave up on a shard. The same call resumes from the finished ones. {error}")


def _check_nodes(ray: Any, job: Job, shipped: list[Any]) -> None:
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    token = job.folder / f"{uuid.uuid4().hex}.partial"
    token.touch()
    files = filter(os.path.exists, job.files.scan(job.source, 0, min(len(job.source), _ROWS_CHECKED)))
    paths = [str(token), *{file["filename"] for file in job.source.cache_files}, *files]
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


def _check(shipped: list[Any], paths: list[str]) -> str | None:
    advice = "must be on storage that every node mounts at the same absolute path."
    if not os.path.exists(paths[0]) or not os.access(os.path.dirname(paths[0]), os.W_OK):
        return f"cannot see or write {os.path.dirname(paths[0])}. cache_dir {advice}"
    if missing := [path for path in paths if not os.path.exists(path)]:
        return f"cannot see {missing[0]}. The source {advice}"
    try:
        _job(shipped)
    except Exception as error:
        return f"cannot load the processor or the function: {cause(error)}. Give it the driver's packages and modules."
    return None


def _job(shipped: list[Any]) -> Job:
    import ray

    name = shipped[0].hex()
    if name not in _jobs:
        _jobs.clear()
        _jobs[name] = ray.get(shipped[0])
    return _jobs[name]


def _write(shipped: list[Any], start: int, stop: int) -> ProcFeaturesError | None:
    """A refusal is returned and not raised, so that it reaches the driver as it is."""
    try:
        _job(shipped).write(start, stop)
    except ProcFeaturesError as error:
        return error
    return None
