"""The Ray check of `corpuscle doctor`."""

import os
from importlib.metadata import version

from corpuscle.ray_jobs.cluster import connect_to_ray
from corpuscle.schemas.errors import UnavailableError, summarize_error
from corpuscle.schemas.settings import Settings

_TASK_TIMEOUT_SECONDS = 45


def _get_corpuscle_version() -> str:
    return version("corpuscle")


def check_ray(settings: Settings) -> str:
    """Check that Ray can be joined or started, and that a worker runs this version of Corpuscle."""
    import ray  # after the cluster module, which sets variables that Ray reads on import

    with connect_to_ray():
        resources = ray.cluster_resources()
        task = ray.remote(num_cpus=0)(_get_corpuscle_version)  # it needs no CPU, so a busy cluster runs it too
        try:
            worker_version = ray.get(task.remote(), timeout=_TASK_TIMEOUT_SECONDS)
        except ray.exceptions.RayError as error:
            raise UnavailableError(
                f"a Ray task failed ({summarize_error(getattr(error, 'cause', None) or error)}); "
                "check that every node is up and has Corpuscle installed"
            ) from error
    if worker_version != _get_corpuscle_version():
        raise UnavailableError(
            f"a Ray worker has Corpuscle {worker_version}, not {_get_corpuscle_version()}; use one image on every node"
        )
    cluster = f"the cluster at {address}" if (address := os.environ.get("RAY_ADDRESS")) else "a private cluster"
    return f"{cluster} ran a task (CPUs: {resources.get('CPU', 0):g}, GPUs: {resources.get('GPU', 0):g})"
