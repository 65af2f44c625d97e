"""Selects the documents that are in a folder and pass the tool filters."""

from corpuscle.discovery.matter.documents import MatterDocuments, RowMask
from corpuscle.discovery.terms.fields import match_date
from corpuscle.discovery.terms.syntax_tree import DateNode
from corpuscle.query.tools.arguments import Filters
from corpuscle.utils.formatting import format_count


def select_population(documents: MatterDocuments, folder: str, filters: Filters) -> tuple[RowMask, list[str]]:
    """Return the matching documents and notes on exclusions. `since` and `until` apply to the family's date."""
    file_filters = filters.copy()
    bounds = {">=": file_filters.pop("since", None), "<=": file_filters.pop("until", None)}
    mask = documents.find_owners(documents.context.select_files(folder, **file_filters).mask)
    date_nodes = [DateNode(relation, str(bound).strip()) for relation, bound in bounds.items() if bound is not None]
    undated_count = int((mask & match_date(documents, DateNode(":", "none"))).sum()) if date_nodes else 0
    for node in date_nodes:
        mask &= match_date(documents, node)
    if not undated_count:
        return mask, []
    return mask, [f"left out {format_count(undated_count, 'document')} with no date; date:none finds them"]
