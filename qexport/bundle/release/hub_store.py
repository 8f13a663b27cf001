"""A release in a model repository of the Hugging Face Hub: one commit for the files, and then one for the index."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx2
from huggingface_hub import CommitOperationAdd, HfApi, constants, errors, get_token
from huggingface_hub.utils import disable_progress_bars, validate_repo_id

from qexport.bundle.release.index import EMPTY, INDEX, MAX_INDEX_BYTES, Index, ReleasedFile, foreign_index, parse_index
from qexport.bundle.release.store import Overtaken, Store, Upload
from qexport.checkpoints.hub import LOGIN, hub_answer
from qexport.checkpoints.source import HUB_ID
from qexport.errors import InputError, QexportError
from qexport.events import Reporter
from qexport.host.cache import file_sha256

REFUSED = (401, 403)
CONFLICTS = (409, 412)  # another commit is under way, or has followed the parent


class HubStore(Store):
    def __init__(self, repository: str, public: bool) -> None:
        self._repository, self._public = repository, public
        if not _is_repository_name(repository):
            raise InputError(f"The target {self} names no repository. Write hf:OWNER/NAME.")
        if constants.is_offline_mode():
            raise InputError(f"{self} cannot be reached while HF_HUB_OFFLINE is set. Unset it, or publish to a folder.")
        if not (token := get_token()):
            raise InputError(f"Publishing to {self} needs a token that may write. To give one, {LOGIN}.")
        self._api = HfApi(token=token)

    def __str__(self) -> str:
        return f"hf:{self._repository}"

    @contextmanager
    def opened(self, report: Reporter) -> Iterator[None]:
        with tempfile.TemporaryDirectory() as self._downloads, disable_progress_bars():
            try:
                self._look_or_create()
                yield
            # The upload of a large file raises RuntimeError, and a refusal of one ValueError.
            except (httpx2.HTTPError, OSError, RuntimeError, ValueError) as error:
                raise self._failure(error) from error

    def _look_or_create(self) -> None:
        with suppress(errors.RepositoryNotFoundError):
            return self._look()
        self._api.create_repo(self._repository, private=not self._public, exist_ok=True)
        self._look()  # someone else may have made it meanwhile

    def _look(self, revision: str | None = None) -> None:
        """Take one commit as the repository's state, from which all is read."""
        info = self._api.model_info(
            self._repository, revision=revision, files_metadata=True, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT
        )
        if not info.private and not self._public:
            raise InputError(f"{self} is public, so anyone could download the release. If that is meant, add --public.")
        if info.private and self._public:
            raise InputError(
                f"{self} is private, and making it public would show its whole history. "
                "Drop --public, or first make it public in its settings on the Hub."
            )
        self._head, self._files = info.sha, {file.rfilename: file for file in info.siblings or []}

    def _download(self, path: str) -> Path:
        return Path(self._api.hf_hub_download(self._repository, path, revision=self._head, cache_dir=self._downloads))

    def read_index(self) -> Index:
        if INDEX not in self._files:
            return EMPTY
        if (self._files[INDEX].size or 0) > MAX_INDEX_BYTES:
            raise foreign_index(self)
        return parse_index(self._download(INDEX).read_bytes(), self)

    def holds(self, file: ReleasedFile) -> bool:
        found = self._files.get(file.path)
        if found is None or found.size != file.bytes:
            return False
        # The Hub knows the SHA-256 of large files only.
        return (found.lfs.sha256 if found.lfs else file_sha256(self._download(file.path))) == file.sha256

    def add(self, uploads: list[Upload], report: Reporter) -> None:
        additions = [CommitOperationAdd(file.path, source) for source, file in uploads]
        self._commit(additions, "Add the files of a release", parent=None)
        for source, file in uploads:
            if not self.holds(file):
                raise QexportError(
                    f"{source} did not arrive whole as {file.path} of {self}, so the index was left as it was. "
                    "Check that the repository's .gitignore allows that path, and run the command again."
                )

    def write_index(self, index: Index) -> None:
        self._commit([CommitOperationAdd(INDEX, index.encoded())], "Publish a release", parent=self._head)
        if self.read_index() != index:
            raise QexportError(f"{self} did not take the new {INDEX}. Check that its .gitignore allows that name.")

    def _commit(self, additions: list[CommitOperationAdd], message: str, parent: str | None) -> None:
        try:
            commit = self._api.create_commit(self._repository, additions, commit_message=message, parent_commit=parent)
        except errors.HfHubHTTPError as error:
            if error.response.status_code in CONFLICTS:
                raise Overtaken from error
            raise
        self._look(commit.oid)

    def _failure(self, error: Exception) -> QexportError:
        if isinstance(error, errors.HfHubHTTPError) and error.response.status_code in REFUSED:
            # A full storage quota is answered with 403 too.
            reason = " ".join((error.server_message or "no reason given").split()).rstrip(".")
            return InputError(
                f"The Hub does not let your token write to {self} ({error.response.status_code}: {reason}). "
                f"Check the owner's name and the token's rights; for another token, {LOGIN}."
            )
        answer = hub_answer(error) or f"{type(error).__name__}: {error}. Check the network and HF_ENDPOINT."
        return QexportError(f"Publishing to {self} failed, and it is safe to run the command again. {answer}")


def _is_repository_name(name: str) -> bool:
    try:
        validate_repo_id(name)
    except errors.HFValidationError:
        return False
    return bool(HUB_ID.fullmatch(name))
