"""`index.json`: which files an app downloads, by the name that its chip reports."""

from typing import Literal

from pydantic import ConfigDict, ValidationError

from qexport.errors import InputError
from qexport.files.schema import Record
from qexport.quant_recipes.socs import SPEED_BIN, known_soc

INDEX, FILES = "index.json", "files"
FORMAT_VERSION = 1
MAX_INDEX_BYTES = 4 * 1024 * 1024


class _Kept(Record):
    """Keys that others have added are written back."""

    model_config = ConfigDict(extra="allow")


class ReleasedFile(_Kept):
    name: str  # in the bundle, and so in the app's folder
    path: str  # in the release. It follows from the content, so no later release puts anything else there
    bytes: int
    sha256: str


class ChipEntry(_Kept):
    soc: str  # that the files were compiled for
    model: str  # the same wherever the weights and the prompt are
    files: list[ReleasedFile]


class Index(_Kept):
    written_by: Literal["qexport"]
    format_version: int = FORMAT_VERSION
    speed_bin: str = f"(?i){SPEED_BIN.pattern}"  # what to cut from a reported name; bins are too many to list
    chips: dict[str, ChipEntry] = {}

    def with_chips(self, entries: list[ChipEntry]) -> "Index":
        """Other chips stay as they are."""
        replaced = {entry.soc for entry in entries}
        chips = {name: entry for name, entry in self.chips.items() if entry.soc not in replaced}
        chips |= {name: entry for entry in entries for name in _reported_names(entry.soc)}
        return self.model_copy(update={"speed_bin": EMPTY.speed_bin, "chips": dict(sorted(chips.items()))})

    def encoded(self) -> bytes:
        return f"{self.model_dump_json(indent=2)}\n".encode()


EMPTY = Index(written_by="qexport")


def _reported_names(name: str) -> tuple[str, ...]:
    soc = known_soc(name)
    return (soc.name, *soc.variants, *soc.sold_as) if soc else (name,)


def foreign_index(target: object) -> InputError:
    return InputError(
        f"{target} holds an {INDEX} that qexport did not write, or that is damaged. Move it, or choose another --to."
    )


def parse_index(content: bytes, target: object) -> Index:
    try:
        index = Index.model_validate_json(content)
    except ValidationError as error:
        raise foreign_index(target) from error
    if index.format_version > FORMAT_VERSION:
        raise InputError(
            f"The {INDEX} of {target} has format {index.format_version}, and this qexport writes {FORMAT_VERSION}. "
            "Publish with a later qexport."
        )
    return index
