"""Folders of data, as `datasets` reads them: from `save_to_disk`, or with files named after their splits."""

import glob
from collections.abc import Collection
from pathlib import Path

from qexport.data.rows import READERS, Rows, data_set_rows, format_of, table_errors
from qexport.errors import InputError

CALIBRATION, EVALUATION = "calibration text", "evaluation text"
DEFAULT_SPLITS = {CALIBRATION: ("train",), EVALUATION: ("test", "validation")}
TEXT_FORMATS = (".txt", ".md")


def is_saved_data_set(folder: Path) -> bool:
    return any((folder / name).is_file() for name in ("dataset_dict.json", "state.json")) and any(
        folder.glob("**/data-*.arrow")
    )


def saved_files(folder: Path) -> list[Path]:
    """Less the results of `map`, which `datasets` leaves beside the data."""
    patterns = ("dataset_dict.json", "dataset_info.json", "state.json", "data-*.arrow")
    return sorted(file for pattern in patterns for file in folder.glob(f"**/{pattern}"))


def saved_rows(folder: Path, what: str) -> Rows:
    import datasets

    with table_errors(f"{what} folder", "a saved data set"):
        saved = datasets.load_from_disk(str(folder), keep_in_memory=False)
        if isinstance(saved, datasets.DatasetDict):
            saved = saved[choose_split(saved, what)]
        yield from data_set_rows(saved, f"{what} folder")


def files_by_split(folder: Path) -> dict[str, list[Path]]:
    """The files of rows or, in a split that has none, those of plain text."""
    from datasets.data_files import EmptyDatasetError, get_data_patterns

    base, splits = glob.escape(str(folder)), {}
    try:
        patterns = get_data_patterns(base)
    except EmptyDatasetError:
        return {}
    for split in patterns:
        found = {Path(name) for pattern in patterns[split] for name in _matches(pattern, base)}
        for formats in (READERS, TEXT_FORMATS):
            if files := sorted(file for file in found if format_of(file) in formats):
                splits[str(split)] = files
                break
    return splits


def _matches(pattern: str, base: str) -> list[str]:
    from datasets.data_files import resolve_pattern

    try:
        return list(resolve_pattern(pattern, base))
    except FileNotFoundError:
        return []


def choose_split(splits: Collection[str], what: str) -> str:
    if not splits:
        suffixes = ", ".join([*READERS, *TEXT_FORMATS])
        raise InputError(f"The {what} is a folder without data files. Put some there ({suffixes}), or name one file.")
    wanted = DEFAULT_SPLITS.get(what, ())
    if found := [split for split in splits if len(splits) == 1] or [split for split in wanted if split in splits]:
        return found[0]
    raise InputError(
        f"The {what} folder has no split {' or '.join(wanted)}, only {', '.join(splits)}. "
        "Name the folder or the file of one split."
    )
