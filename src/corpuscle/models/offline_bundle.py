"""Portable copies of models for offline machines: regular files without symlinks, and a checksum file."""

import hashlib
import shutil
from pathlib import Path

CHECKSUM_FILE_NAME = "SHA256SUMS"  # in the format of `sha256sum -c`


def _compute_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def list_model_files(directory: Path) -> list[Path]:
    """List the files below `directory`, excluding the checksum file."""
    return sorted(path for path in directory.rglob("*") if path.is_file() and path.name != CHECKSUM_FILE_NAME)


def copy_model(source: Path, target: Path) -> None:
    """Copy the model in `source` to `target`. The checksum file is written last, so an interrupted copy has none."""
    checksum_path = target / CHECKSUM_FILE_NAME
    if source.resolve() != target.resolve():
        checksum_path.unlink(missing_ok=True)
        for path in list_model_files(source):
            target_path = target / path.relative_to(source)
            target_path.parent.mkdir(parents=True, exist_ok=True)
            target_path.unlink(missing_ok=True)  # it may be a link to a file that other snapshots share
            shutil.copyfile(path, target_path)
    if not checksum_path.exists():
        lines = (
            f"{_compute_sha256(path)}  {path.relative_to(source).as_posix()}\n" for path in list_model_files(source)
        )
        checksum_path.write_text("".join(lines), "utf-8")


def find_integrity_error(directory: Path) -> str | None:
    """Describe the first missing or corrupt file in `directory`, or return None if all checksums match."""
    checksum_path = directory / CHECKSUM_FILE_NAME
    lines = checksum_path.read_text("utf-8", "replace").splitlines() if checksum_path.is_file() else []
    if not lines:
        return f"{CHECKSUM_FILE_NAME} is missing"
    for line in lines:
        expected_digest, _, name = line.partition("  ")
        if not (directory / name).is_file():
            return f"{name} is missing"
        if _compute_sha256(directory / name) != expected_digest:
            return f"{name} is damaged"
    return None
