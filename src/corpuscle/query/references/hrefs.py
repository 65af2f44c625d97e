"""Link resolution, following the rules of browsers and static site generators."""

from urllib.parse import unquote

import polars as pl

from corpuscle.query.catalog.row_mapping import ROW_DTYPE
from corpuscle.query.references.name_resolution import extract_parent
from corpuscle.query.references.names import filter_by_substrings

_PAGE_EXTENSION = r"(?i)\.(?:md|mdx|markdown|rst|html?|txt|ipynb|adoc)$"
_INDEX_PAGE = r"(?i)/(?:_?index|readme)$"

_address = pl.col("address")
_base = pl.col("base")
_href = pl.col("href")


def _unquote_hrefs(hrefs: pl.Series) -> pl.Series:
    escaped_hrefs = hrefs.filter(hrefs.str.contains("%", literal=True)).unique()
    return hrefs.replace(escaped_hrefs, pl.Series([unquote(href) for href in escaped_hrefs], dtype=pl.String))


def _normalize_addresses(addresses: pl.Series) -> pl.Series:
    """Resolve `.` and `..`. An address above the root retains its `..`, so it matches nothing."""
    addresses = (addresses + "/").str.replace_all(r"/(?:\.?/)+", "/")
    parent_traversal = r"/(?:[^/.][^/]*|\.[^/.][^/]*)/\.\./"
    while addresses.str.contains(parent_traversal).any():
        addresses = addresses.str.replace_all(parent_traversal, "/")
    return addresses.str.strip_suffix("/")


def list_candidate_addresses(links: pl.DataFrame) -> pl.DataFrame:
    """Return each `address` that a link (`id`, `path`, `href`) can resolve to. A lower `attempt` is more likely."""
    href = _href.str.replace(r"[#?].*", "").str.replace_all(r"\\([_()\[\] *])", "${1}").str.replace_all(r"\\", "/")
    links = links.with_columns(href, base=extract_parent(pl.col("path")))
    links = links.with_columns(_unquote_hrefs(links["href"]))
    relative_links = links.filter(~_href.str.starts_with("/"))
    # A site generator serves guide.md as guide/, and some authors write links relative to that URL.
    page_relative_links = relative_links.filter(_href.str.contains(r"^\.\./(?:.*/)?[^.]*$")).with_columns(base="path")
    interpretations = [relative_links, page_relative_links]
    absolute_links = links.filter(_href.str.starts_with("/"))
    while absolute_links.height:  # the site root may be any ancestor directory
        interpretations.append(absolute_links)
        absolute_links = absolute_links.with_columns(extract_parent(_base)).drop_nulls("base")
    addresses = pl.concat(interpretations).select("id", address=_base + "/" + _href)
    addresses = addresses.with_columns(_normalize_addresses(addresses["address"]))
    html_pages = addresses.filter(_address.str.contains(r"(?i)\.html?$"))
    html_pages = html_pages.with_columns(_address.str.replace(r"(?i)(?:/index)?\.html?$", ""))
    return pl.concat([addresses, html_pages]).with_row_index("attempt")


def list_target_addresses(files: pl.DataFrame, directories: pl.Series) -> pl.DataFrame:
    """Return each `address` of `files` (`target`, `target_row`) and `directories`, in order of `preference`."""
    files = files.with_columns(address="target")
    pages = files.filter(_address.str.contains(_PAGE_EXTENSION)).with_columns(_address.str.replace(_PAGE_EXTENSION, ""))
    index_pages = pages.filter(_address.str.contains(_INDEX_PAGE)).with_columns(extract_parent(_address))
    directory_targets = directories.to_frame("target").with_columns(
        target_row=pl.lit(None, ROW_DTYPE), address="target"
    )
    return pl.concat([files, pages, index_pages, directory_targets]).with_row_index("preference")


def resolve_links(links: pl.DataFrame, paths: pl.Series, directories: pl.Series) -> pl.DataFrame:
    """Return `id`, `target` and `target_row` for the `links` (`id`, `path`, `href`) that resolve.

    `target_row` is null if the target is a directory.
    """
    candidates = list_candidate_addresses(links)
    files = paths.to_frame("target").with_columns(target_row=pl.int_range(pl.len(), dtype=ROW_DTYPE))
    files = filter_by_substrings(files, ["target"], candidates["address"].unique())
    matches = candidates.join(list_target_addresses(files, directories), on="address")
    return matches.sort("attempt", "preference").unique("id", keep="first").select("id", "target", "target_row")
