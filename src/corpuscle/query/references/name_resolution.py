"""Resolution of a name to the nearest matching file, without crossing into another matter.

The search covers the members of the file that mentions the name, then its directory, then each ancestor directory.
From an ancestor it descends only through sections: directories named for a document type or a department. So
`acme/exhibits/` is reachable from all of `acme/`, but nothing in `acme/` is reachable from `globex/`.
"""

from enum import IntEnum

import polars as pl

from corpuscle.query.references import name_keys

MAX_CANDIDATES = 10
_SECTION_WORDS = (
    "accounting admin agreement all amendment ancillary and annex annexe appendice appendix archive asset attachment "
    "audit board certificate closing commercial common compliance consent contract copie corporate correspondence "
    "current data diligence disclosure doc document documentation draft due email employment enclosure engineering "
    "environmental executed exhibit file final finance financial form general governance guide handbook hr image "
    "insurance invoice ip it legal letter litigation mail main manual material meeting memo minute misc note old "
    "operation opinion other paper pdf plan policie policy procedure reference regulatory report resource runbook "
    "scan schedule security shared signed spec spreadsheet standard statement supporting tax template transaction"
)
_SECTION = f"^(?:(?:{'|'.join(_SECTION_WORDS.split())})(?: |$))+$"


class SearchRange(IntEnum):
    """The directories, other than sections, that the search for a mention may descend into."""

    SECTIONS = 0  # none, because every deal has an Exhibit B
    BELOW = 1  # any descendant of the mention's directory
    ANYWHERE = 2  # all, because wiki page names and document numbers are intended to be unique


def extract_parent(path: pl.Expr) -> pl.Expr:
    """Extract the parent directory of `path`. The root is the empty string."""
    return path.str.extract(r"(?s)^(.*)/")


def _expand_to_ancestors(names: pl.DataFrame) -> pl.DataFrame:
    """Repeat each name for each ancestor `directory` of its file.

    `via_sections` is true if every directory between that ancestor and the file is a section.
    """
    directory = pl.col("directory")
    base_name = directory.str.extract(r"([^/]*)$").str.replace(r"(?i)\.zip$", "")
    is_section = name_keys.strip_ordinal(name_keys.build_key(base_name)).str.contains(_SECTION)
    is_mount = directory.str.count_matches("/") == 1
    level = names.with_columns(
        directory=extract_parent(pl.col("path")), via_sections=True, distance=pl.col("match_rank") * 1000
    ).drop("path")
    levels = [level]
    while (level := level.filter(directory != "")).height:
        parents = level.select(directory.unique()).with_columns(parent=extract_parent(directory), is_section=is_section)
        level = level.join(parents, on="directory").with_columns(
            directory="parent",
            via_sections=pl.col("via_sections") & pl.col("is_section") & ~is_mount,
            distance=pl.col("distance") + 1,
        )
        level = level.drop("parent", "is_section")
        levels.append(level)
    return pl.concat(levels)


def _select_best_candidates(names: pl.DataFrame) -> pl.DataFrame:
    """Return the `match_rank` and `candidates` of the nearest files for each (`key`, `directory`)."""
    nearest = names.filter(pl.col("distance") == pl.col("distance").min().over("key", "directory")).sort("row")
    # Files with identical content do not make a reference ambiguous.
    nearest = nearest.unique(["key", "directory", "content"], keep="first", maintain_order=True)
    return nearest.group_by("key", "directory").agg(
        pl.col("match_rank").first(), candidates=pl.col("row").head(MAX_CANDIDATES)
    )


def find_nearest_candidates(mentions: pl.DataFrame, names: pl.DataFrame, search_range: SearchRange) -> pl.DataFrame:
    """Return `id`, `match_rank` and `candidates` for the `mentions` (`id`, `path`, `key`) that match a name.

    `names` has the columns `key`, `row`, `match_rank`, `path` and `content`, an integer shared by identical files.
    """
    pending = mentions.join(names, on="key", how="semi").select("id", "key", directory="path")
    names = _expand_to_ancestors(names.join(pending, on="key", how="semi"))
    local_candidates = _select_best_candidates(
        names if search_range > SearchRange.SECTIONS else names.filter("via_sections")
    )
    ancestor_candidates = local_candidates
    if search_range == SearchRange.BELOW:
        ancestor_candidates = _select_best_candidates(names.filter("via_sections"))
    matches_by_level: list[pl.DataFrame] = []
    while pending.height or not matches_by_level:
        # Level 0 is the members of the mentioning file, and level 1 is its directory.
        candidates = local_candidates if len(matches_by_level) < 2 else ancestor_candidates
        level = pending.join(candidates, on=["key", "directory"], how="left")
        matches_by_level.append(level.drop_nulls("match_rank").select("id", "match_rank", "candidates"))
        unmatched = level.filter(pl.col("match_rank").is_null())
        pending = unmatched.select("id", "key", extract_parent(pl.col("directory"))).drop_nulls()
    return pl.concat(matches_by_level)
