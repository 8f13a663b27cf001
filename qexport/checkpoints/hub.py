"""Downloads from the Hugging Face Hub, and its failures in plain words."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.client import responses
from pathlib import Path

from qexport.errors import InputError, QexportError

LOGIN = "log in with `hf auth login` or set HF_TOKEN"
MAX_MESSAGE_CHARACTERS = 300


def download_config(repository: str, revision: str | None, name: str) -> Path | None:
    """The file, in a folder that is named after the commit, or None if the repository has no such file."""
    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache

    with _hub_errors(repository):
        if not isinstance(try_to_load_from_cache(repository, name, revision=revision), str):
            # This fails after one timeout, whereas a download retries a silent network for minutes.
            # Any answer is left to the download, which retries a busy Hub.
            with suppress(errors.HfHubHTTPError):
                get_hf_file_metadata(hf_hub_url(repository, name, revision=revision))
        try:
            return Path(hf_hub_download(repository, name, revision=revision))
        except errors.RemoteEntryNotFoundError:
            return None


def download(repository: str, commit: str, patterns: list[str]) -> Path:
    """The commit's folder, with those of its files that match."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import filter_repo_objects

    with _hub_errors(repository):
        folder = Path(snapshot_download(repository, revision=commit, allow_patterns=patterns))
    # If the Hub refuses to list the files, snapshot_download returns whatever the cache has.
    for name in filter_repo_objects(list_files(repository, commit), allow_patterns=patterns):
        if not (folder / name).is_file():
            raise QexportError(f"The Hub did not send {name} of {repository}. Run the command again.")
    return folder


def list_files(repository: str, revision: str | None) -> list[str]:
    """The names of a revision's files. Without a network, of those that the cache knows."""
    import httpx2
    from huggingface_hub import errors, get_cached_repo_tree, snapshot_download

    with _hub_errors(repository):
        with suppress(errors.CachedRepoTreeNotFoundError):
            return [file.path for file in get_cached_repo_tree(repository, revision=revision)]
        with suppress(errors.OfflineModeIsEnabled, httpx2.TransportError):
            return _ask_for_files(repository, revision)
        folder = Path(snapshot_download(repository, revision=revision, local_files_only=True))
    return [file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()]


@functools.cache  # a batch plans many jobs of one commit
def _ask_for_files(repository: str, revision: str | None) -> list[str]:
    from huggingface_hub import list_repo_files

    return list_repo_files(repository, revision=revision)


def size_and_sha256(repository: str, revision: str | None, name: str) -> tuple[int | None, str | None] | None:
    """Of a file of weights, which is not downloaded. None if the Hub does not tell."""
    import httpx2
    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url

    try:
        found = get_hf_file_metadata(hf_hub_url(repository, name, revision=revision))
    except (httpx2.HTTPError, errors.OfflineModeIsEnabled, errors.HFValidationError):
        return None
    return found.size, found.etag


def hub_answer(error: BaseException) -> str | None:
    """The Hub's status and message, and what to do about them, if an answer of the Hub led to this error.

    huggingface_hub and datasets raise errors of their own from it, which speak of the connection.
    """
    from huggingface_hub.errors import HfHubHTTPError

    if not isinstance(error, HfHubHTTPError):
        cause = error.__cause__ or error.__context__
        return hub_answer(cause) if cause else None
    status = error.response.status_code
    answer = f"The Hub answered {status} {responses.get(status, '')}".rstrip()
    if message := " ".join((error.server_message or "").split())[:MAX_MESSAGE_CHARACTERS].rstrip("."):
        answer += f": {message}"
    if status == 429:
        return f"{answer}. Try again later; for a higher rate limit, {LOGIN}."
    if status in (401, 403):
        return f"{answer}. Check that your token may read it and that no proxy blocks it; for another token, {LOGIN}."
    return f"{answer}. Try again later." if status >= 500 else f"{answer}. Check the name and HF_ENDPOINT."


@contextmanager
def _hub_errors(repository: str) -> Iterator[None]:
    import httpx2
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError as error:
        raise InputError(
            f"{repository} is gated. Accept its terms at https://huggingface.co/{repository}, then {LOGIN}."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise InputError(
            f"{repository} has no such revision. Give a branch, a tag or a commit of it.", key="revision"
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise InputError(
            f"{repository} is neither a folder nor a repository on the Hub. Check the name; if it is private, {LOGIN}."
        ) from error
    except (errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled, httpx2.HTTPError) as error:
        if answer := hub_answer(error):
            raise QexportError(f"{repository} could not be downloaded. {answer}") from error
        raise QexportError(
            f"{repository} is not in the local cache and could not be downloaded ({type(error).__name__}). "
            f"Check the network and HF_HUB_OFFLINE; if the repository is private, {LOGIN}."
        ) from error
