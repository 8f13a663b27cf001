"""The batch file: its layout, its matrices, and paths that are relative to it."""

import itertools
import math
import os
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qexport.checkpoints.source import short_names
from qexport.errors import InputError
from qexport.files.yamlfile import Place, read_yaml
from qexport.plan.options import REFUSED
from qexport.quant_recipes.recipe import AUTO, built_in_recipes

FORMAT_VERSION = 1
MAX_JOBS = 1000
SECTIONS = ("format_version", "defaults", "jobs")
# Keys that a file of format 1 may have, and that are passed over.
DROPPED = {"tune": "The batch file's `tune` is passed over: qexport does not tune. Try `recipe: auto`."}
EXAMPLE = "{model: smollm2_135m, soc: SM8550}"

Placed = tuple[Any, Place]  # a value, and where the file gives it
Matrix = dict[str, list[Placed]]


@dataclass(frozen=True)
class Request:
    """One cell of a matrix, not yet checked."""

    index: int  # in the file's list of jobs
    values: dict[str, Any]
    places: dict[str, Place]


class BatchFile:
    """Collects mistakes, so that they can be reported together."""

    def __init__(self, path: Path) -> None:
        self._document = read_yaml(path, "batch file")
        self._folder = path.absolute().parent
        self._mistakes: dict[str, None] = {}  # an ordered set: every cell of a matrix repeats its mistakes
        self.warnings: set[str] = set()

    def requests(self) -> list[Request]:
        matrices = self._matrices()
        count = sum(math.prod(map(len, matrix.values())) for _, matrix in matrices)
        if count > MAX_JOBS:
            self._note(("jobs",), f"the lists expand to {count:,} jobs, and the limit is {MAX_JOBS:,}. Split the file.")
            self.raise_mistakes()
        return [request for index, matrix in matrices for request in self._expand(index, matrix)]

    def blame(self, request: Request, key: str, text: str) -> None:
        place = request.places.get(key, ("jobs", request.index))
        self._note(place, text, key, request.index)

    def raise_mistakes(self) -> None:
        if self._mistakes:
            raise InputError("\n".join(self._mistakes))

    def _note(self, place: Place, text: str, key: str = "", index: int | None = None) -> None:
        if index is None and len(place) > 1 and isinstance(place[1], int):
            index = place[1]
        owner = "" if index is None else f"job {index + 1}"
        if place and str(place[0]).lower() == "defaults":
            owner = "defaults"
        self._mistakes[f"{', '.join(filter(None, (self._document.where(place), owner, key)))}: {text}"] = None

    def _matrices(self) -> list[tuple[int, Matrix]]:
        """Each with the index of its job, and with one command."""
        if not isinstance(self._document.data, dict):
            raise InputError(f"{self._document.path}: a batch file holds a list of jobs, as in `jobs: [{EXAMPLE}]`.")
        sections = self._keys(self._document.data, ())
        self._check_version(*sections.get("format_version", (FORMAT_VERSION, ())))
        for key, (_, place) in sections.items():
            if key not in SECTIONS:
                self._note(place, f"the key {key!r} is unknown here. Options belong under `defaults` or in a job.")
        values, place = sections.get("defaults", (None, ()))
        defaults = self._matrix(values or {}, place) or {}
        jobs, place = sections.get("jobs", (None, ()))
        if not isinstance(jobs, list) or not jobs:
            self._note(place, f"'jobs' must list at least one job, as in `jobs: [{EXAMPLE}]`.")
            return []
        own = (self._matrix(job, (*place, index)) for index, job in enumerate(jobs))
        sound = ((index, job) for index, job in enumerate(own) if job is not None)
        return [(index, matrix) for index, job in sound for matrix in _with_defaults(job, defaults)]

    def _check_version(self, version: Any, place: Place) -> None:
        if not re.fullmatch(r"[1-9]\d{0,8}", str(version).strip()):
            self._note(place, f"format_version is {str(version)[:80]!r}. Write {FORMAT_VERSION}, or remove it.")
        elif int(version) > FORMAT_VERSION:  # its other keys cannot be judged
            raise InputError(
                f"{self._document.where(place)}: the file has format {version}; "
                f"this qexport reads up to {FORMAT_VERSION}. Upgrade qexport."
            )

    def _keys(self, mapping: dict[str, Any], place: Place) -> dict[str, Placed]:
        """Keys may be spelled like the command's flags, and in any case."""
        found: dict[str, Placed] = {}
        for written, value in mapping.items():
            key = written.strip().lower().replace("-", "_")
            if key in found:
                self._note((*place, written), f"the key {key!r} is repeated. Keep one.")
            found[key] = value, (*place, written)
        return found

    def _matrix(self, mapping: Any, place: Place) -> Matrix | None:
        if not isinstance(mapping, dict):
            self._note(place, f"expected options, such as {EXAMPLE}.")
            return None
        matrix = {}
        for key, (value, where) in self._keys(mapping, place).items():
            if key in DROPPED:
                self.warnings.add(DROPPED[key])
                continue
            if value == []:
                self._note(where, "the list is empty. Give at least one value.", key)
            is_list = isinstance(value, list)
            matrix[key] = [(item, (*where, n)) for n, item in enumerate(value)] if is_list else [(value, where)]
        return matrix

    def _expand(self, index: int, matrix: Matrix) -> Iterator[Request]:
        for cell in itertools.product(*matrix.values()):
            chosen = dict(zip(matrix, cell, strict=True))
            command = _command(chosen.get("command"))
            yield Request(
                index,
                {key: self._located(key, value, command) for key, (value, _) in chosen.items()},
                {key: place for key, (_, place) in chosen.items()},
            )

    def _located(self, key: str, value: Any, command: str) -> Any:
        """A path made absolute, so that the current folder plays no part. Names stay names."""
        if (
            key not in ("model", "adapter", "recipe", "calib", "eval_text", "tools", "images")
            or not isinstance(value, str)
            or not value
        ):
            return value
        if key in ("calib", "eval_text") and value.startswith("hf:"):
            return value
        # os.path, since Path raises for an unknown ~user and for a name that is too long
        path = str(self._folder / os.path.expanduser(value))  # noqa: PTH111
        if key == "recipe":
            return _known(value, [*built_in_recipes(), AUTO]) or path
        # WikiText is the task even beside a folder of its name.
        is_there = os.path.isfile if key == "calib" and value.lower() == "wikitext" else os.path.exists
        if key in ("eval_text", "tools", "images") or command == "compile" or is_there(path):
            return path
        if key == "model" and (name := _known(value, short_names())):
            return short_names()[name]
        is_name = re.fullmatch(r"[\w-]+" if key == "calib" else r"\w[\w.-]*(/\w[\w.-]*)?", value)
        return value if is_name and not is_there(value) else path


def _with_defaults(job: Matrix, defaults: Matrix) -> Iterator[Matrix]:
    """A matrix for each of the job's commands, with the defaults that this command has a use for."""
    commands = (defaults | job).get("command")
    if commands is None:
        yield defaults | job
    for command in commands or ():
        unused = REFUSED.get(_command(command), ())
        yield {key: values for key, values in defaults.items() if key not in unused} | job | {"command": [command]}


def _command(given: Placed | None) -> str:
    return str(given[0]).strip().lower() if given else "export"


def _known(value: str, names: Collection[str]) -> str | None:
    name = value.strip().lower()
    return name if name in names else None
