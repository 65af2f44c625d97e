"""The upkeep flow, which infra/prefect.yaml deploys once a week."""

from prefect import flow, task
from prefect.cache_policies import NO_CACHE

from corpuscle.flows.ingest import create_report_artifact
from corpuscle.maintenance import compaction, snapshot_history, verify
from corpuscle.ray_jobs.task_executor import RayExecutor
from corpuscle.schemas.errors import UnavailableError
from corpuscle.schemas.results import Result
from corpuscle.schemas.settings import load_settings
from corpuscle.storage.checkpoints import retry_on_conflict
from corpuscle.storage.locations import open_corpus_store


@flow(name="upkeep", persist_result=False)
def upkeep(corpus: str | None = None) -> None:
    """Compact, verify, then collect garbage. In this order, a damaged corpus retains the old snapshots needed for
    repair.
    """
    settings = load_settings(corpus=corpus)
    store = open_corpus_store(settings)

    def compact_segments() -> Result:
        with RayExecutor(0, settings.cluster_wait_seconds) as executor:
            return retry_on_conflict(store, lambda: compaction.compact_corpus(settings, executor))

    def verify_objects() -> Result:
        if not (report := retry_on_conflict(store, lambda: verify.verify_corpus(store, None))).ok:
            raise UnavailableError(report.render())
        return report

    def collect_garbage() -> Result:
        return retry_on_conflict(
            store,
            lambda: snapshot_history.collect_garbage(store, settings.keep_days, False, settings.keep_answers_days),
        )

    steps = {"compact_segments": compact_segments, "verify_objects": verify_objects, "collect_garbage": collect_garbage}
    reports = [task(name=name, cache_policy=NO_CACHE)(step)() for name, step in steps.items()]
    create_report_artifact("upkeep", "\n".join(report.render() for report in reports))
