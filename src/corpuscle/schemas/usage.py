"""The token usage and cost of a scan, a batch or a standing question."""

from pydantic import Field

from corpuscle.schemas.results import Result
from corpuscle.utils.formatting import format_count


class RunUsage(Result):
    """The model requests and tokens of one run. Responses from the response cache are not counted."""

    model: str
    calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    failures: int = Field(0, description="Documents or questions for which the model gave no usable reply.")
    capped: bool = Field(False, description="Whether it stopped at max_tokens.")

    def render(self) -> str:
        """Render the call and token counts, and whether the run reached its token cap."""
        cap = " It stopped at the token cap; run it again to go on." if self.capped else ""
        tokens = f"{self.input_tokens:,} tokens in, {self.output_tokens:,} out"
        return f"{format_count(self.calls, 'call')} to {self.model}: {tokens}.{cap}"
