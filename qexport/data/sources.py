"""The data behind a name: a file, a folder, or a data set on the Hub."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from qexport.data.folders import CALIBRATION, DEFAULT_SPLITS, EVALUATION
from qexport.data.reading import Data, HubData, data_identity, data_of, hub_data, public_name, read_data
from qexport.data.rows import data_set_rows, table_errors
from qexport.errors import InputError, QexportError

__all__ = ["CALIBRATION", "EVALUATION", "DownloadError", "data_set_errors", "load_data"]


class DownloadError(QexportError):
    pass


def load_data(name: str, what: str, identity: str | None = None) -> tuple[str, Data]:
    """A name for the report, and the start of the data. With a plan's `identity`, it is the data that was planned."""
    if source := hub_data(name):
        data = _stream(source._replace(revision=identity or source.revision), name, what)
        return f"{name} at commit {identity[:7]}" if identity else name, data
    data = read_data(Path(name), what)
    if identity and data_identity(data) != identity:
        raise InputError(
            f"The {what} ({public_name(name)}) changed after the export was planned. "
            "Run the command again once it is saved, or on a copy that nothing writes to."
        )
    return public_name(name), data


def _stream(source: HubData, name: str, what: str) -> Data:
    """Only as much is downloaded as is read."""
    import datasets

    with table_errors(f"{what} {name}", "a data set"), data_set_errors(name):
        try:
            splits = datasets.load_dataset(source.repository, source.config, revision=source.revision, streaming=True)
        except datasets.exceptions.DatasetNotFoundError as error:
            raise InputError(f"{error} Check the name; if it is private or gated, set HF_TOKEN.") from error
        except ValueError as error:  # a config that is unknown or missing; the message lists those there are
            if not str(error).startswith(("BuilderConfig", "Config name is missing")):
                raise
            reason = " ".join(str(error).partition("Example")[0].split())[:500]
            raise InputError(f"{name} does not load: {reason} Write hf:{source.repository}:CONFIG:SPLIT.") from error
        wanted = (source.split,) if source.split else DEFAULT_SPLITS[what]
        split = next((split for split in wanted if split in splits), None)
        if split is None:
            raise InputError(
                f"{name} has no split {' or '.join(wanted)}, only {', '.join(map(str, splits))}. "
                f"Name one, as in hf:{source.repository}:SPLIT or hf:{source.repository}:CONFIG:SPLIT."
            )
        return data_of(data_set_rows(splits[split], f"{what} {name}"), f"the {what} {name}")


@contextmanager
def data_set_errors(name: str) -> Iterator[None]:
    """Tells a failed download, and a data set that no longer loads anywhere, from any other failure."""
    import httpx2

    try:
        yield
    # `datasets` reports a Hub that refuses the request, or lacks the data set, as a missing file.
    except (ConnectionError, TimeoutError, httpx2.HTTPError, FileNotFoundError) as error:
        raise DownloadError(f"{name} could not be downloaded ({_reason(error)}).") from error
    except RuntimeError as error:
        if "scripts are no longer supported" not in str(error):
            raise
        raise InputError(
            f"The data of {name} is published as a loading script, which the datasets library no longer runs. "
            "Choose another, or use a copy of that data in Parquet or JSONL."
        ) from error


def _reason(error: BaseException) -> str:
    """The Hub's own answer, if one lies behind the error."""
    from huggingface_hub.errors import HfHubHTTPError

    cause: BaseException | None = error
    while cause and not isinstance(cause, HfHubHTTPError):
        cause = cause.__cause__ or cause.__context__
    if not isinstance(cause, HfHubHTTPError):
        return f"{type(error).__name__}; check the network"
    return f"the Hub answered {cause.response.status_code}: {cause.server_message or cause.response.reason_phrase}"
