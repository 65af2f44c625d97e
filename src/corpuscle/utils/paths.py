"""Corpus paths: absolute, separated by "/", and without a trailing slash."""


def normalize_path(raw_path: str) -> str:
    """Return the canonical form of a path that a user entered, such as `docs/`, `/docs//a` or `./docs`."""
    names: list[str] = []
    for name in raw_path.split("/"):
        if name == "..":
            del names[-1:]
        elif name not in ("", "."):
            names.append(name)
    return "/" + "/".join(names)


def get_descendant_bounds(directory: str) -> tuple[str, str]:
    """Return `(lower, upper)` such that `lower <= path < upper` for every path below `directory`."""
    prefix = directory.rstrip("/")
    return prefix + "/", prefix + "0"  # "0" follows "/", so the range of hr/ excludes hr-old/


def is_within(path: str, directory: str) -> bool:
    """Return whether `path` is `directory` or one of its descendants."""
    return path == directory or path.startswith(get_descendant_bounds(directory)[0])


def get_parent_path(path: str) -> str:
    """Return the parent directory of `path`. The parent of the root is the root."""
    return path.rpartition("/")[0] or "/"


def get_base_name(path: str) -> str:
    """Return the last component of `path`."""
    return path.rpartition("/")[2]
