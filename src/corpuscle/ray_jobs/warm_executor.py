"""The executor of a server, whose runs are too small and frequent to start a process each."""

from corpuscle.ray_jobs.task_executor import RayExecutor


class WarmRayExecutor(RayExecutor):
    """A `RayExecutor` that starts its claims actor immediately. Create it while Ray is connected."""

    def __init__(self) -> None:
        super().__init__()
        self.warm_up(worker_count=0)
