"""The base classes of results."""

from collections.abc import Callable, Sequence

from pydantic import BaseModel, ConfigDict, Field


class Result(BaseModel):
    model_config = ConfigDict(defer_build=True)  # a command builds only the models that it uses

    def render(self) -> str:
        """Render the result as text, for a user or a chat model."""
        raise NotImplementedError


class Listing[ItemT](Result):
    """One page of a list. `next` is the cursor for the page after it."""

    items: list[ItemT]
    total: int | None = Field(description="The total number of items. Null if the search stopped early.")
    next: str | None = None
    notes: list[str] = []
    missing_segments: int = Field(0, description="The number of segments omitted because no shard responded.")

    def render_footer(self) -> Sequence[str]:
        """Return the lines that follow the items: the cursor of the next page, and the notes."""
        total = "more, not counted" if self.total is None else f"{self.total:,}"
        cursor_lines = [f"{len(self.items):,} of {total}; go on with cursor {self.next}"] if self.next else []
        return [*([] if self.items else ["nothing found"]), *cursor_lines, *self.notes]

    def render(self) -> str:
        """Render each item, followed by the footer."""
        return self.render_items(lambda item: item.render())

    def render_items(self, render_item: Callable[[Result], str]) -> str:
        """Render the listing, calling `render_item` for each item that is shown."""
        return "\n".join(
            [*(render_item(item) for item in self.items if isinstance(item, Result)), *self.render_footer()]
        )
