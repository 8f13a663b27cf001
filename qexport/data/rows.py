"""The rows of a data file, each with its place in the file.

`datasets` decodes Arrow and Parquet. It does not get JSON or CSV, since it guesses types (the answer 007 becomes 7, and
2024-01-02 a timestamp) and reads a JSON list whole. Nor is `load_dataset` called: it copies the data into a cache that
others can read or, if it streams, imports torch.
"""

import csv
import io
import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from qexport.data.conversations import TOO_DEEP, column_name, is_message
from qexport.data.row_shapes import shape_of, used_columns
from qexport.errors import InputError, QexportError
from qexport.files.textfile import COMPRESSED, read_text

Rows = Iterator[tuple[str, object]]

FILE_CHARACTERS = 16 * 1024 * 1024  # of a longer file, the rest is not read
ROW_CHARACTERS = 1024 * 1024
SEPARATORS = ",;\t|"
HEADER_LINES = 20  # a title and empty rows may come before the header


def json_rows(path: Path, what: str) -> Rows:
    """A JSON value a line, or one value, which may be a list of rows."""
    text, name = read_text(path, what, FILE_CHARACTERS), f"{what} {path.name}"
    is_cut = len(text) == FILE_CHARACTERS
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if not lines or (len(lines) > 1 and _is_json(lines[0][1])):
        rows: Rows = ((f"Line {number} of the {name}", _json(line, name, number)) for number, line in lines)
        count = len(lines)
    else:
        value = _json(text, name, partial=is_cut)
        values = value if isinstance(value, list) and not any(map(is_message, value[:1])) else [value]
        rows, count = ((f"Row {number} of the {name}", row) for number, row in enumerate(values, 1)), len(values)
    if is_cut and count < 2:
        raise InputError(f"The {name} starts with a row of more than {ROW_CHARACTERS:,} characters. Split it.")
    return itertools.islice(rows, count - 1 if is_cut else count)


def _is_json(line: str) -> bool:
    try:
        from_json(line)
    except ValueError:
        return False
    return True


def _json(text: str, name: str, line: int | None = None, partial: bool = False) -> object:
    try:
        return from_json(text, allow_partial=partial)
    except ValueError as error:  # its words name the fault and quote nothing
        reason, _, place = str(error).partition(" at line ")
        number, _, column = place.partition(" column ")
    if reason.startswith("recursion"):
        raise InputError(f"Line {line or number} of the {name} {TOO_DEEP}")
    reason = "it is cut short" if reason.startswith("EOF") else reason
    raise InputError(
        f"The {name} is not valid JSON at line {line or number}, column {column}: {reason}. "
        "Give a row a line, or one list of rows; if it is plain text, give it the suffix .txt."
    )


def csv_rows(path: Path, what: str) -> Rows:
    text, name = read_text(path, what, FILE_CHARACTERS), f"{what} {path.name}"
    lines = io.StringIO(text).readlines()
    if not text.strip():
        return
    start, separator = _find_header(lines, "\t" + SEPARATORS if format_of(path) == ".tsv" else SEPARATORS)
    records = _records(lines, start, separator, name, is_cut=len(text) == FILE_CHARACTERS)
    place, names = next(records, (f"The {name}", []))
    used = used_columns(names, place)
    for place, cells in records:
        if any(cells[len(names) :]):
            raise InputError(
                f"{place} has {len(cells)} cells, and its header {len(names)}. "
                f"Put quotes around each cell that holds {separator!r}."
            )
        row = {key: cell or None for key, cell in itertools.zip_longest(names, cells) if key in used}
        if cells != names:  # files that were joined repeat their header
            yield place, row


def _find_header(lines: list[str], separators: str) -> tuple[int, str]:
    """The first line that names the columns of a row shape, and the separator that gives it the most cells."""
    for index, line in enumerate(lines[:HEADER_LINES]):
        separator = max(separators, key=line.count)
        if shape_of([column_name(cell).strip('"').strip() for cell in line.split(separator)]):
            return index, separator
    index = next(index for index, line in enumerate(lines) if line.strip())
    return index, max(separators, key=lines[index].count)


def _records(lines: list[str], start: int, separator: str, name: str, is_cut: bool) -> Iterator[tuple[str, list[str]]]:
    body = lines[start : -1 if is_cut else None]
    tabs = {line.count("\t") for line in body if line.strip()}
    # Most TSV knows no quoting, and there a cell that starts with a quote would swallow the next rows.
    if separator == "\t" and len(tabs) == 1 and tabs != {0}:
        yield from ((f"Line {number} of the {name}", _tsv_cells(line)) for number, line in enumerate(body, start + 1))
        return
    reader, number = csv.reader(body, delimiter=separator, skipinitialspace=True, strict=True), start + 1
    try:
        for cells in reader:
            yield f"Line {number} of the {name}", cells
            number = start + reader.line_num + 1
    except csv.Error as error:
        if not is_cut or reader.line_num < len(body):
            raise InputError(
                f"Line {number} of the {name} is not valid CSV: {error}. Check its quotes, or save the file as JSONL."
            ) from None


def _tsv_cells(line: str) -> list[str]:
    """A cell loses its quotes only if they are as a spreadsheet writes them."""
    cells = [cell.lstrip(" ") for cell in line.rstrip("\n").split("\t")]
    unquoted = [cell[1:-1].replace('""', '"') for cell in cells]
    return [
        bare if cell == '"' + bare.replace('"', '""') + '"' else cell
        for cell, bare in zip(cells, unquoted, strict=True)
    ]


def parquet_rows(path: Path, what: str) -> Rows:
    import datasets
    import pyarrow.parquet

    name = f"{what} {path.name}"
    with table_errors(name, "Parquet"), path.open("rb") as file:
        table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        columns, schema = used_columns(table.schema_arrow.names, f"The {name}"), table.schema_arrow
        features = datasets.Features.from_arrow_schema(pyarrow.schema(map(schema.field, columns), schema.metadata))
        rows = (row for batch in table.iter_batches(16, columns=columns) for row in batch.to_pylist())
        yield from _numbered(map(features.decode_example, rows), name)


def arrow_rows(path: Path, what: str) -> Rows:
    import datasets

    name = f"{what} {path.name}"
    with table_errors(name, "Arrow"):
        yield from data_set_rows(datasets.Dataset.from_file(str(path)), name)


def data_set_rows(data_set: Any, name: str) -> Rows:
    """Of a `Dataset` or an `IterableDataset`. Unused columns are not decoded."""
    if data_set.column_names:
        data_set = data_set.select_columns(used_columns(data_set.column_names, f"The {name}"))
    return _numbered(data_set.with_format(None), name)


@contextmanager
def table_errors(name: str, form: str) -> Iterator[None]:
    try:
        yield
    except QexportError:
        raise
    except Exception as error:  # Arrow's and `datasets`' errors are of many types, and may quote the data
        raise InputError(
            f"The {name} cannot be read as {form} ({type(error).__name__}). It is damaged, a Git LFS pointer, or has "
            "values other than text in the columns that are read. Save or download it again."
        ) from None


def _numbered(rows: Iterable[dict[str, Any]], name: str) -> Rows:
    for number, row in enumerate(rows, 1):
        yield f"Row {number} of the {name}", {column: _without_nulls(value) for column, value in row.items()}


def _without_nulls(value: Any) -> Any:
    """Arrow gives each object the keys of all others in its column, as nulls, which a template would write out."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    return value


def format_of(path: Path) -> str:
    """The suffix before that of any compression."""
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSED else path).suffix.lower()


READERS: dict[str, Callable[[Path, str], Rows]] = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), json_rows),
    **dict.fromkeys((".csv", ".tsv"), csv_rows),
    ".parquet": parquet_rows,
    ".arrow": arrow_rows,
}
