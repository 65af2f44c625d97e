"""The outcome of a standing question, which both a review and a refresh report."""

from typing import Literal

from pydantic import Field

from corpuscle.schemas.results import Result
from corpuscle.schemas.usage import RunUsage
from corpuscle.utils.formatting import format_count


class AnswerChange(Result):
    subject: str = Field(description="The question, or for a scan the path.")
    before: str | None
    after: str | None
    documents: list[str] = Field(description="The added, edited or removed documents that changed it.")

    def render(self) -> str:
        """Render the previous and the new answer on one line, with the documents that caused the change."""
        cause = f" (by {', '.join(self.documents)})" if self.documents and self.documents != [self.subject] else ""
        return f"  {self.subject}: {self.before or 'none'} -> {self.after or 'none'}{cause}"


class StandingReport(Result):
    name: str
    kind: Literal["scan", "batch"]
    subject: str
    snapshot: int = Field(description="The snapshot that it last ran on.")
    changes: list[AnswerChange] = []
    usage: RunUsage | None = None
    error: str | None = None

    def render(self) -> str:
        """Render a summary line, followed by each change."""
        state = (
            f"failed: {self.error}"
            if self.error
            else f"{format_count(len(self.changes), 'change')} at snapshot {self.snapshot}"
        )
        return "\n".join(
            [
                f"Standing {self.kind} {self.name} ({self.subject}): {state}",
                *(change.render() for change in self.changes),
            ]
        )
