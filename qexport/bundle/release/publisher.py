"""Publishes bundles as a release. Files are only ever added, and the index changes last."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress

from qexport.bundle.float_model import Name
from qexport.bundle.release.folder_store import FolderStore
from qexport.bundle.release.index import Index
from qexport.bundle.release.selection import Candidate, find_bundles, select
from qexport.bundle.release.store import Overtaken, Store, Upload
from qexport.data.preamble import APP_SETTINGS
from qexport.errors import InputError, QexportError
from qexport.events import Listener, Notice, Reporter, ignore, stage
from qexport.files.paths import output_path
from qexport.files.schema import Record

HUB_PREFIX = "hf:"
SCHEME = re.compile(r"[a-z][a-z0-9+.-]+:/", re.IGNORECASE)  # one letter is a drive
ATTEMPTS = 8


class Release(Record):
    target: str
    public: bool
    published: list[str]  # chips
    kept: list[str]  # those of earlier releases that were not given again
    bytes: int  # of the published chips' files, each counted once
    new_bytes: int  # of those that the target lacked
    bundle_bytes: int
    warnings: list[str]
    index: Index


def publish(bundles: Name | Iterable[Name], to: Name, *, public: bool = False, listener: Listener = ignore) -> Release:
    """Write what an app needs of some bundles, or of a folder of them, to a folder or to `hf:OWNER/NAME`."""
    store, warnings = _store(os.fspath(to), public), list[str]()

    def warn(text: str) -> None:
        warnings.append(text)
        listener(Notice(text))

    folders = find_bundles([bundles] if isinstance(bundles, str | os.PathLike) else bundles, listener)
    with stage(listener, "Check the bundles") as report:
        candidates = select(folders, report)
    if public and (parts := candidates[0].preamble.parts):
        warn(f"Anyone can read your {' and '.join(parts)} in the release's {APP_SETTINGS}, which the app needs.")
    for manifest in (candidate.manifest for candidate in candidates):
        if obstacle := manifest.settings.runner.android_obstacle(manifest.settings, manifest.model.architecture):
            warn(f"Android's stock module cannot run the files for {manifest.settings.soc}: {obstacle}.")

    uploads = {file.path: Upload(one.folder / file.name, file) for one in candidates for file in one.entry.files}
    with stage(listener, f"Publish to {store}") as report:
        index, new_bytes = _write(store, candidates, [*uploads.values()], report)

    published, model = sorted(candidate.entry.soc for candidate in candidates), candidates[0].entry.model
    kept = {entry.soc: entry.model for entry in index.chips.values() if entry.soc not in published}
    if behind := sorted(soc for soc in kept if kept[soc] != model):
        warn(f"The index keeps an earlier model or prompt for {', '.join(behind)}. Publish new bundles for those too.")
    return Release(
        target=str(store),
        public=public,
        published=published,
        kept=sorted(kept),
        bytes=sum(upload.file.bytes for upload in uploads.values()),
        new_bytes=new_bytes,
        bundle_bytes=sum(file.bytes for one in candidates for file in one.manifest.files.values()),
        warnings=warnings,
        index=index,
    )


def _store(target: str, public: bool) -> Store:
    if target.lower().startswith(HUB_PREFIX):
        from qexport.bundle.release.hub_store import HubStore  # every command would wait for huggingface_hub

        return HubStore(target[len(HUB_PREFIX) :], public)
    if not target.strip() or SCHEME.match(target):
        raise InputError("--to is empty or an address. Give a folder, or hf:OWNER/NAME for a repository on the Hub.")
    if public:
        raise InputError(f"--public applies to the Hub, and {target} is a folder. Drop it, or write hf:OWNER/NAME.")
    return FolderStore(output_path(target))


def _write(store: Store, candidates: list[Candidate], uploads: list[Upload], report: Reporter) -> tuple[Index, int]:
    """The new index, and how many bytes were added."""
    added: dict[str, int] = {}
    for _ in range(ATTEMPTS):
        with suppress(Overtaken), store.opened(report):
            store.read_index()  # one that is not qexport's is refused before anything is added
            if missing := [upload for upload in uploads if not store.holds(upload.file)]:
                store.add(missing, report)
                added |= {file.path: file.bytes for _, file in missing}
            earlier = store.read_index()  # a long upload leaves time for another release
            index = earlier.with_chips([candidate.entry for candidate in candidates])
            if index != earlier:
                store.write_index(index)
            return index, sum(added.values())
    raise QexportError(f"Others changed {store} during each of {ATTEMPTS} attempts. Run the command again.")
