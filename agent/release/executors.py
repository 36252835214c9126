"""Where jobs run: on this machine's GPU in turn, or on a Ray cluster. Either way a job has its GPU to itself."""

import functools
import os
from collections.abc import Callable, Generator, Sequence
from typing import Any, Protocol

from justgoal_kernels.console import log, showing_progress
from justgoal_kernels.runtime.errors import UsageError
from justgoal_kernels.runtime.stored.files import cache_dir, locked

Job = Callable[[], Any]
Results = Generator[tuple[int, Any], None, None]
RETRIES = 3  # for each job, after the loss of its worker
_GPU_TYPE = "accelerator_type:"


class Executor(Protocol):
    def probe(self, job: Job) -> Any:
        """Runs a job where the others will run. It may look at a GPU, but does no work on it."""

    def map(self, jobs: Sequence[Job]) -> Results:
        """Starts the jobs in order, and yields each one's index and value as it ends."""


class Local:
    def probe(self, job: Job) -> Any:
        return job()

    def map(self, jobs: Sequence[Job]) -> Results:
        gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "").partition(",")[0].replace("/", "-") or "0"
        path = cache_dir() / "locks" / f"gpu-{os.uname().nodename}-{gpu}"
        waiting = functools.partial(log.info, "waiting for GPU %s, which another run is using", gpu)
        for index, job in enumerate(jobs):
            with locked(path, busy=waiting):
                value = job()
            yield index, value


def _call(job: Job) -> Any:
    with showing_progress():  # Ray sends a worker's standard error to the driver
        return job()


class Ray:
    """Joins the cluster that RAY_ADDRESS names, or the one on this machine. It never starts one."""

    def __init__(self, gpu_type: str | None) -> None:
        try:
            import ray
        except ImportError:
            raise UsageError("--executor ray needs the `ray` extra; run `pip install '.[ray]'` in a checkout") from None
        try:
            if not ray.is_initialized():
                ray.init(address="auto")
        except ConnectionError:
            raise UsageError("no Ray cluster was found; set RAY_ADDRESS, or run this on one of its nodes") from None
        resources = ray.cluster_resources()
        types = sorted(name.removeprefix(_GPU_TYPE) for name in resources if name.startswith(_GPU_TYPE))
        if not types or not resources.get("GPU"):
            raise UsageError("the Ray cluster has no GPU of a known type")
        if gpu_type not in types and (gpu_type or len(types) > 1):
            raise UsageError(f"choose one of the cluster's GPU types with --gpu-type: {', '.join(types)}")
        # GPU work happens in child processes, so a worker can serve again.
        remote = ray.remote(num_gpus=1, accelerator_type=gpu_type or types[0], max_retries=RETRIES, max_calls=0)
        self._remote = remote(_call)

    def probe(self, job: Job) -> Any:
        ((_, value),) = self.map([job])
        return value

    def map(self, jobs: Sequence[Job]) -> Results:
        import ray

        pending = {self._remote.remote(job): index for index, job in enumerate(jobs)}
        try:
            while pending:
                (done,), _ = ray.wait(list(pending))
                yield pending.pop(done), ray.get(done)
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, UsageError | OSError):
                raise error.cause from None
            raise
        except ray.exceptions.RayError as error:
            raise UsageError(f"Ray could not finish a job: {' '.join(str(error).split())}") from None
        finally:
            for each in pending:
                ray.cancel(each, force=True)
