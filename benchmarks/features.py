"""Random arguments for the calls that benchmarks.interfaces times."""

import itertools
import re

import numpy as np

from benchmarks.queries import QuerySampler
from corpuscle.query.catalog.directories import get_directory_table
from tests.support.chat import make_action_reply, make_answer_reply, make_read_call
from tests.support.files import make_pdf

_file_counter = itertools.count(1)


def generate_mock_reply(request):
    """Reply as a zero-latency chat model: skip each scan window, or quote the top search hit."""
    messages = request["messages"]
    if "verdict" in str(request.get("response_format")):
        return {"verdict": "skip"}
    if len(messages) == 2:
        return make_action_reply(make_read_call(re.findall(r"\[(d\d+)\] /.*  p\. ", messages[-1]["content"])[0]))
    handle = re.search(r"\[(d\d+)\]", messages[3]["content"])[1]
    phrases = re.findall(r"[A-Za-z]{2,}(?: [A-Za-z]{2,}){2}", messages[3]["content"].partition("\n\n")[2])
    return make_answer_reply("As quoted.", phrases[0], path=handle) if phrases else {"not_found": "Nothing to quote."}


class ArgumentSampler:
    def __init__(self, view, seed):
        self.queries = QuerySampler(view, seed)
        self._view = view
        catalog = view.catalog
        self.longest_path = catalog.paths[int(catalog.columns["text_bytes"].argmax())]
        self.page_count = len(view.read_document(self.longest_path).page_starts)
        depths = catalog.names["depth"]
        largest_trees = get_directory_table(catalog).table.top_k(50, by="files")["path"]

        def count_entries(directory):
            rows = catalog.find_rows_below(directory)
            return np.count_nonzero(depths[rows.start : rows.stop] == directory.count("/") + 1)

        self.largest_directory = max(largest_trees, key=count_entries)

    def draw_path(self):
        return self._view.catalog.paths[self.queries.draw_row()]

    def _draw_page(self):
        return {"path": self.longest_path, "pages": str(self.queries.rng.randint(1, self.page_count))}

    def _draw_term(self):
        return f"{self.queries.draw_long_word()} w/10 {self.queries.draw_long_word()[:5]}*"

    def build_tool_calls(self):
        """Map each label to a tool name and an argument sampler. The first argument is positional in the CLI."""
        queries = self.queries
        return {
            "ls": ("ls", lambda: {"path": self.largest_directory}),
            "ls by date": ("ls", lambda: {"path": self.largest_directory, "sort": "date"}),
            "tree": ("tree", lambda: {"path": "/"}),
            "glob": ("glob", lambda: {"pattern": queries.draw_glob()}),
            "find": ("find", lambda: {"name": queries.draw_long_word()}),
            "locate": ("locate", lambda: {"path": self.draw_path()}),
            "grep": ("grep", lambda: {"pattern": queries.draw_literal_pattern()}),
            "match": ("match", lambda: {"query": self._draw_term()}),
            "keyword search": ("search", lambda: {"query": queries.draw_short_query(), "mode": "keyword"}),
            "search": ("search", lambda: {"query": queries.draw_sentence()}),
            "preview": ("preview", lambda: {"path": self.draw_path()}),
            "read": ("read", self._draw_page),
            "links": ("links", lambda: {"path": self.draw_path()}),
            "sql": ("sql", lambda: {"query": "select extension, count(*), sum(size) from files group by 1"}),
            "exceptions": ("exceptions", dict),
            "status": ("status", dict),
        }

    def draw_question(self):
        return f"What is said of {self.queries.draw_sentence()}?"

    def draw_terms(self):
        return [self._draw_term() for _ in range(10)]

    def draw_note(self):
        return f"/notes/{next(_file_counter)}.md", f"# Note\n\n{self.queries.draw_sentence()}, see [the first](1.md)."

    def draw_upload(self):
        return f"/notes/{next(_file_counter)}.pdf", make_pdf(
            f"Upload {next(_file_counter)}. {self.queries.draw_short_query()}"
        )
