"""The `Corpus` methods that run a chat model over many documents or many questions."""

import os
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from corpuscle.review.results import BatchReport, BatchRequest, Estimate, ScanReport, ScanRequest
from corpuscle.schemas.errors import BadArgumentsError
from corpuscle.schemas.results import Listing
from corpuscle.schemas.settings import Settings, format_validation_error
from corpuscle.schemas.standing_reports import StandingReport

if TYPE_CHECKING:
    from corpuscle.corpus.view import View
    from corpuscle.storage.object_store import ObjectStore


class ReviewMethods(ABC):
    settings: Settings
    store: ObjectStore

    @abstractmethod
    def view(self, user: str | None = None, snapshot: int | None = None) -> View:
        """Return a view of `snapshot` for `user`."""

    def scan(self, criterion: str, **options: Any) -> ScanReport | Estimate:
        """Classify every selected document by `criterion`. With `dry_run`, return a cost estimate instead.

        See docs/reference/reviews.md for the options.
        """
        return self._run_review(ScanRequest, criterion=criterion, **options)  # type: ignore[return-value]

    def batch(self, questions: str | os.PathLike[str], **options: Any) -> BatchReport | Estimate:
        """Answer a sheet of questions. With `dry_run`, return a cost estimate instead.

        See docs/reference/reviews.md for the options.
        """
        return self._run_review(BatchRequest, questions=questions, **options)  # type: ignore[return-value]

    def _run_review(
        self,
        request_type: type[ScanRequest | BatchRequest],
        *,
        user: str | None = None,
        snapshot: int | None = None,
        dry_run: bool = False,
        save: str | None = None,
        all: bool = False,
        progress: bool = False,
        **options: Any,
    ) -> ScanReport | BatchReport | Estimate:
        from corpuscle.access import audit_log
        from corpuscle.models.chat.factory import is_served
        from corpuscle.review import standing_questions
        from corpuscle.review.planning import plan_review
        from corpuscle.storage.locations import normalize_location

        file_uris = {
            name: normalize_location(options[name]) for name in ("questions", "out") if options.get(name) is not None
        }
        try:
            request = request_type.model_validate(options | file_uris)
        except ValidationError as error:
            raise BadArgumentsError(f"bad arguments: {format_validation_error(error)}") from error
        if save is not None:
            standing_questions.validate_name(save)
        review = plan_review(self.store, self.view(user, snapshot), request)
        if dry_run:
            return review.estimate_cost()
        from corpuscle.flows.review import run_review

        review.all_items = all
        audit_log.record_event(self.store, user, review.kind, [request.folder], out=request.out)
        report = run_review(review, progress)
        if not is_served(self.settings):
            report.notes.append(
                f"{report.usage.model} is a small model and is often wrong. Set --llm-url to use a larger one."
            )
        if save is not None:
            standing_questions.save_standing_question(self.store, save, review, report)
        return report

    def standing(self, *, run: bool = False, remove: str | None = None) -> Listing[StandingReport]:
        """List the saved scans and batches. `run` runs them now, as each refresh does; `remove` deletes one."""
        from corpuscle.review import standing_questions

        if remove is not None:
            standing_questions.remove_standing_question(self.store, remove)
        if run:
            from corpuscle.flows.review import run_standing_questions

            reports = run_standing_questions(self.settings)
        else:
            reports = [saved.build_report() for saved in standing_questions.list_standing_questions(self.store)]
        return Listing[StandingReport](items=reports, total=len(reports))
