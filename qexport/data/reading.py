"""A user's data, from a file, a folder or the Hub: one text, or conversations."""

import hashlib
import itertools
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from qexport.data.conversations import Conversation, is_message
from qexport.data.folders import choose_split, files_by_split, is_saved_data_set, saved_files, saved_rows
from qexport.data.row_shapes import SHAPES_IN_WORDS, read_row
from qexport.data.rows import READERS, ROW_CHARACTERS, Rows, format_of, json_rows
from qexport.errors import InputError
from qexport.files.textfile import CORPUS_CHARACTERS, check_regular_file, read_corpus, read_text

Data = str | list[Conversation]

MAX_ROWS = 20_000
MAX_ROWS_READ = 10 * MAX_ROWS  # with those that are passed over
# Conversations under another suffix would be taken for text, braces and all.
STARTS_WITH_A_CONVERSATION = re.compile(
    r'[\s\[]*\{\s*"(?:.{0,200}?")?(?:messages|conversations?|prompt|instruction)"\s*:', re.DOTALL
)
HUB_PREFIX = "hf:"
HUB_NAME = re.compile(r"hf:(\w[\w.-]*/\w[\w.-]*)(?:@([\w./-]+))?(?::([\w.-]+))??(?::([\w.-]+))?")


class HubData(NamedTuple):
    repository: str
    revision: str | None
    config: str | None
    split: str | None


def hub_data(name: str) -> HubData | None:
    """The parts of a Hub data set's name; None for the name of a file or a task."""
    if not name.startswith(HUB_PREFIX):
        return None
    if not (found := HUB_NAME.fullmatch(name)):
        raise InputError(f"{name!r} names no data set. Write hf:OWNER/NAME, then any of @REVISION, :CONFIG and :SPLIT.")
    return HubData(*found.groups())


def data_files(path: Path) -> list[Path]:
    """The files that local data consists of. Those of a folder give the same data in any other folder."""
    if not path.is_dir():
        return [path]
    if is_saved_data_set(path):
        return saved_files(path)
    return sorted({file for files in files_by_split(path).values() for file in files})


def public_name(name: str) -> str:
    """What a bundle calls the data. It names no folder of this machine."""
    if hub_data(name):
        return name
    return "a local folder" if Path(name).is_dir() else Path(name).name


def read_data(path: Path, what: str) -> Data:
    """The start of a file or a folder, which may be of any size."""
    if not path.is_dir():
        reader = _reader(path, what)
        return data_of(reader(path, what), f"the {what} {path.name}") if reader else read_corpus(path, what)
    if is_saved_data_set(path):
        return data_of(saved_rows(path, what), f"the {what} folder")
    splits = files_by_split(path)
    files = (file for file in splits[choose_split(splits, what)] if file.stat().st_size)
    rows = (row for file in files for row in (_reader(file, what) or _text_row)(file, what))
    return data_of(rows, f"the {what} folder")


def _reader(path: Path, what: str) -> Callable[[Path, str], Rows] | None:
    """None for plain text."""
    check_regular_file(path, what)
    reader = READERS.get(format_of(path))
    if reader is None and STARTS_WITH_A_CONVERSATION.match(read_text(path, what, 1024)):
        return json_rows
    return reader


def _text_row(path: Path, what: str) -> Rows:
    yield f"The {what} {path.name}", read_corpus(path, what)[:ROW_CHARACTERS]


def data_of(rows: Rows, name: str) -> Data:
    """The first rows. Those of text are joined, with an empty line between them."""
    texts: list[str] = []
    conversations: list[Conversation] = []
    characters = 0
    for place, row in itertools.islice(rows, MAX_ROWS_READ):
        document = read_row(row, place)
        length = len(document if isinstance(document, str) else document.content())
        if length > ROW_CHARACTERS:
            raise InputError(f"{place} has more than {ROW_CHARACTERS:,} characters. Split or remove it.")
        characters += length
        if isinstance(document, Conversation):
            conversations.append(document)
        elif document.strip():
            texts.append(document.strip())
        if texts and conversations:
            raise InputError(f"{place} mixes text rows and conversations. Keep one kind in the data.")
        if characters >= CORPUS_CHARACTERS or len(texts) + len(conversations) == MAX_ROWS:
            break
    if not texts and not conversations:
        raise InputError(
            f"There are no rows in {name}, or only empty ones and ones labelled false. "
            f"Give some with {SHAPES_IN_WORDS}."
        )
    return conversations or "\n\n".join(texts)[:CORPUS_CHARACTERS]


def data_identity(data: Data) -> str:
    """Stands for the content, whatever its file's name, format and shape of rows."""
    parts = ["text", data] if isinstance(data, str) else ["conversations", *(item.content() for item in data)]
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()


def read_conversation(path: Path) -> Conversation:
    """The one conversation of a file."""
    what = "messages file"
    rows = [row for _, row in itertools.islice(json_rows(path, what), MAX_ROWS)]
    if rows and all(map(is_message, rows)):  # a message a line
        rows = [rows]
    conversation = read_row(rows[0], f"The {what} {path}") if len(rows) == 1 else None
    if not isinstance(conversation, Conversation):
        raise InputError(
            f"The {what} {path} does not hold exactly one conversation. "
            'Give a JSON list such as [{"role": "user", "content": "Hi"}].'
        )
    return conversation
