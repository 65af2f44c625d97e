"""The result models of `corpuscle doctor`."""

from pydantic import Field, computed_field

from corpuscle.schemas.results import Listing, Result


class CheckResult(Result):
    name: str
    ok: bool
    detail: str = Field(description="The outcome of the check. For a failure, the cause and the remedy.")

    def render(self) -> str:
        """Format the result as one line of the report."""
        return f"{'ok' if self.ok else 'FAILED':<7}{self.name:<9}{self.detail}"


class DoctorReport(Listing[CheckResult]):
    @computed_field  # type: ignore[prop-decorator]
    @property
    def ok(self) -> bool:
        return all(check.ok for check in self.items)
