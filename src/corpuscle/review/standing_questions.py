"""Standing questions: named scans and batches that are rerun after each refresh and report what changed."""

import json
import logging
import re
import time
from collections.abc import Iterator
from typing import Literal, NamedTuple

import polars as pl
from pydantic import BaseModel

from corpuscle.models.chat.factory import is_served
from corpuscle.review.batch.runner import BatchRunner, format_answer_cell
from corpuscle.review.response_cache import ENTRY_SCHEMA, discard_if_purged
from corpuscle.review.results import BatchReport, BatchRequest, Recall, ScanReport, ScanRequest
from corpuscle.review.scan.runner import ScanRunner
from corpuscle.schemas.errors import BadRequestError, NotFoundError
from corpuscle.schemas.object_keys import STANDING_QUESTIONS_PREFIX
from corpuscle.schemas.standing_reports import AnswerChange, StandingReport
from corpuscle.storage.object_store import ObjectStore

_logger = logging.getLogger(__name__)


class StandingQuestion(BaseModel):
    """The stored definition of a standing question, with a summary of its last run."""

    name: str
    request: ScanRequest | BatchRequest
    owner: str | None  # the question runs with this user's access
    llm_url: str | None
    hosted: bool = False  # the model is hosted by `serve --vllm`, whose URL is valid only while it runs
    model: str
    model_key: str | None = None  # ChatModel.cache_key of the last run
    snapshot: int
    recall: Recall | None  # None for a batch
    whole: bool  # the last run had no failures and did not reach its token cap

    @property
    def kind(self) -> Literal["scan", "batch"]:
        return "scan" if isinstance(self.request, ScanRequest) else "batch"

    def build_report(self, **outcome: object) -> StandingReport:
        """Return this question's report, with the additional fields in `outcome`."""
        subject = self.request.criterion if isinstance(self.request, ScanRequest) else self.request.questions
        fields = {"name": self.name, "kind": self.kind, "subject": subject, "snapshot": self.snapshot}
        return StandingReport.model_validate(fields | outcome)


class SubjectOutcome(NamedTuple):
    """A verdict or an answer, as it is compared between runs."""

    text: str
    dependencies: dict[str, str]
    cited_paths: list[str]
    is_skipped_by_ranker: bool = False


def validate_name(name: str) -> str:
    """Return `name`, or raise BadRequestError if it is not a valid name for a standing question."""
    if not re.fullmatch(r"[A-Za-z0-9][\w.-]{0,63}", name, re.ASCII):
        raise BadRequestError(
            f"cannot save as {name!r}; a name must have 1 to 64 letters, digits, dots, dashes or underscores"
        )
    return name


def list_standing_questions(store: ObjectStore) -> list[StandingQuestion]:
    """Return the latest definition of each standing question."""
    keys = sorted(
        stored_object.key
        for stored_object in store.list_objects(f"{STANDING_QUESTIONS_PREFIX}/")
        if stored_object.key.endswith(".json")
    )
    latest_key_by_name = {key.split("/")[2]: key for key in keys}
    return [StandingQuestion.model_validate_json(store.get_object(key)) for key in latest_key_by_name.values()]


def remove_standing_question(store: ObjectStore, name: str) -> None:
    """Delete the question `name`: its definitions first, so that none is left without outcomes."""
    if not (objects := store.list_objects(f"{STANDING_QUESTIONS_PREFIX}/{validate_name(name)}/")):
        raise NotFoundError(f"no standing question is named {name}; `corpuscle standing` lists them")
    store.delete_objects(
        sorted((stored_object.key for stored_object in objects), key=lambda key: not key.endswith(".json"))
    )


def collect_outcomes(review: ScanRunner | BatchRunner) -> dict[str, SubjectOutcome]:
    """Return the outcomes of a finished `review`, by question for a batch and by path for a scan."""
    if isinstance(review, BatchRunner):
        return {
            text: SubjectOutcome(
                format_answer_cell(row), row.dependencies, [citation["path"] for citation in row.citations]
            )
            for text, row in review.rows
        }
    rows = review.table.select("path", "verdict", "by", "content_id").iter_rows()
    return {
        path: SubjectOutcome(verdict, {path: content_id} if content_id else {}, [], (verdict, by) == ("skip", "ranker"))
        for path, verdict, by, content_id in rows
    }


def merge_outcomes(review: ScanRunner | BatchRunner, previous: dict[str, SubjectOutcome]) -> dict[str, SubjectOutcome]:
    """Return the run's outcomes. A subject with no usable result keeps its `previous` outcome, if it has one."""
    if isinstance(review, BatchRunner):
        failed_subjects = {text for text, row in review.rows if row.failed}
    else:
        failed_subjects = set(review.table.filter(pl.col("verdict") == "maybe", pl.col("by").is_null())["path"])
    return {
        subject: previous[subject] if subject in failed_subjects else outcome
        for subject, outcome in collect_outcomes(review).items()
        if subject not in failed_subjects or subject in previous
    }


def save_standing_question(
    store: ObjectStore,
    name: str,
    review: ScanRunner | BatchRunner,
    report: ScanReport | BatchReport,
    previous: dict[str, SubjectOutcome] | None = None,
) -> None:
    """Store the run's outcomes, commit them by storing the definition, and then delete the previous run."""
    previous_keys = [stored_object.key for stored_object in store.list_objects(f"{STANDING_QUESTIONS_PREFIX}/{name}/")]
    run_prefix = f"{STANDING_QUESTIONS_PREFIX}/{name}/{time.time_ns():020}"
    outcomes = merge_outcomes(review, previous or {})
    entries = [(key, json.dumps(outcome, ensure_ascii=False)) for key, outcome in outcomes.items()]
    table = store.add_table(run_prefix, pl.DataFrame(entries, ENTRY_SCHEMA, orient="row"))
    discard_if_purged(store, review.context.snapshot, [table.key])
    settings = review.context.settings
    llm_url = settings.llm_url
    standing = StandingQuestion(
        name=name,
        request=review.request,
        owner=review.context.access.user,
        llm_url=llm_url and _remove_credentials(llm_url),
        hosted=not llm_url and is_served(settings),
        model=report.usage.model,
        model_key=review.model_key,
        snapshot=report.snapshot,
        recall=getattr(report, "recall", None),
        whole=not report.usage.capped and not report.usage.failures,
    )
    store.create_object(f"{run_prefix}.json", standing.model_dump_json().encode())
    store.delete_objects(previous_keys)
    _logger.info("saved the standing question %s at snapshot %d", name, report.snapshot)


def _remove_credentials(url: str) -> str:
    """Remove the user info and the query string from `url`."""
    return re.sub(r"//[^/]*@|\?.*", lambda match: "//" if match[0].startswith("//") else "", url)


def load_last_outcomes(store: ObjectStore, name: str) -> dict[str, SubjectOutcome]:
    """Return the outcomes of the last committed run of the question `name`."""
    keys = [stored_object.key for stored_object in store.list_objects(f"{STANDING_QUESTIONS_PREFIX}/{name}/")]
    run_prefix = max(key for key in keys if key.endswith(".json")).removesuffix(".json")
    tables = (pl.read_parquet(store.get_object(key)) for key in keys if key.startswith(f"{run_prefix}/"))
    return {key: SubjectOutcome(*json.loads(value)) for table in tables for key, value in table.iter_rows()}


def diff_outcomes(before: dict[str, SubjectOutcome], after: dict[str, SubjectOutcome]) -> Iterator[AnswerChange]:
    """Yield each subject whose outcome changed, with the documents that probably caused the change."""
    empty_outcome = SubjectOutcome("", {}, [])
    for subject in dict.fromkeys([*after, *before]):
        old = before.get(subject, empty_outcome)
        new = after.get(subject, empty_outcome)
        if old.text != new.text and {old.text, new.text} != {"", "skip"}:
            changed_paths = sorted(
                {path for path, _ in old.dependencies.items() ^ new.dependencies.items() if path.startswith("/")}
            )
            changed_cited_paths = [path for path in changed_paths if path in new.cited_paths] or [
                path for path in changed_paths if path in old.cited_paths
            ]
            yield AnswerChange(
                subject=subject,
                before=old.text or None,
                after=new.text or None,
                documents=changed_cited_paths or changed_paths,
            )
