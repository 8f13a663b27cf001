"""Which bundles may be released together, and which of their files."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from qexport.bundle.float_model import Name
from qexport.bundle.manifest import MANIFEST, PROGRAM, README, TEMPLATES, Manifest, read_any_manifest, read_manifest
from qexport.bundle.publishing import manifest_was_edited
from qexport.bundle.release.index import FILES, ChipEntry, ReleasedFile
from qexport.bundle.stored import StoredBundle
from qexport.data.preamble import APP_SETTINGS, Preamble
from qexport.errors import InputError
from qexport.events import Advance, Listener, Notice
from qexport.files.paths import user_path
from qexport.host.cache import digest


@dataclass(frozen=True)
class Candidate:
    """A bundle that is fit to be released."""

    folder: Path
    manifest: Manifest
    preamble: Preamble

    @property
    def prompt_identity(self) -> str:
        """A part that is empty and one that is left out give the same prompt."""
        return Preamble(**{part: value for part, value in self.preamble if value}).identity

    @property
    def entry(self) -> ChipEntry:
        records = self.manifest.files
        names = {PROGRAM, *self.manifest.runner.device_files(records)}
        names |= {name for name in records if name.startswith("app/")}
        files = [
            ReleasedFile(name=name, path=f"{FILES}/{records[name].sha256}", **dict(records[name]))
            for name in sorted(names)
        ]
        model = digest(self.manifest.model.weights_identity, self.prompt_identity)
        return ChipEntry(soc=self.manifest.settings.soc, model=model, files=files)


def find_bundles(names: Iterable[Name], listener: Listener) -> list[Path]:
    """Each once. A folder that is no bundle stands for the bundles in it."""
    folders = [Path(os.path.realpath(folder)) for name in names for folder in _bundles_in(name, listener)]
    if not folders:
        raise InputError("The list of bundles is empty. Name at least one.")
    return [*dict.fromkeys(folders)]


def _bundles_in(name: Name, listener: Listener) -> list[Path]:
    if not os.fspath(name):
        raise InputError("A bundle's name is empty. Name a bundle, or a folder of bundles.")
    folder = user_path(name)
    if os.path.lexists(folder / MANIFEST) or not os.path.isdir(folder):  # noqa: PTH112  (Path raises for long names)
        return [folder]
    # An export that is under way, or was killed, has a hidden folder here.
    inner = [path for path in sorted(folder.iterdir()) if path.is_dir() and not path.name.startswith(".")]
    bundles = [
        path for path in inner if os.path.lexists(path / MANIFEST) and isinstance(read_any_manifest(path), Manifest)
    ]
    if not bundles:
        raise InputError(f"{folder} is not a bundle and holds none. Give the --out of `export` or `compile`.")
    for path in inner:
        if path not in bundles:
            listener(Notice(f"{path} is not a bundle, and is left out."))
    return bundles


def select(folders: list[Path], advance: Advance) -> list[Candidate]:
    manifests = {folder: _fit_manifest(folder) for folder in folders}
    _check_chips_and_weights(manifests)
    candidates: list[Candidate] = []
    for folder, manifest in manifests.items():
        advance(len(candidates), len(manifests))
        candidates.append(candidate := Candidate(folder, manifest, StoredBundle.open(folder).preamble))
        if candidate.prompt_identity != candidates[0].prompt_identity:
            raise InputError(
                f"{folders[0]} and {folder} differ in their system prompt, tools or template options, and a release "
                "has one prompt. Export them with the same, or publish each to a target of its own."
            )
    return candidates


def _fit_manifest(folder: Path) -> Manifest:
    manifest = read_manifest(folder)
    recompile = f"`qexport compile BUNDLE --soc {manifest.settings.soc} --out NEW`"
    if manifest_was_edited(folder, manifest):  # the files are read later, and only once
        raise InputError(f"{folder / MANIFEST} does not match its checksum. Copy or export the bundle again.")
    if manifest.settings.emulator:
        raise InputError(f"{folder} was written for the emulator (--emulator). Make a device's with {recompile}.")
    if manifest.quality is None:
        raise InputError(f"{folder} is unverified: its quality was never measured. Export it without --no-verify.")
    if manifest.verification is None:
        raise InputError(f"{folder} is unverified: it never ran on the emulator. Make one that has with {recompile}.")
    if manifest.checksum is None and not _is_borne_out(folder, manifest, manifest.verification.summary):
        raise InputError(f"{folder / MANIFEST} was edited after the export. Copy or export the bundle again.")
    return manifest


def _is_borne_out(folder: Path, manifest: Manifest, summary: str) -> bool:
    """The manifests of qexport 0.1 and 0.2 have no checksum. Their README has one, and says what was checked."""
    is_later = TEMPLATES in manifest.files or APP_SETTINGS in manifest.files
    if is_later or README not in manifest.files or not (folder / README).is_file():
        return False
    readme = (folder / README).read_text(encoding="utf-8", errors="replace")
    return summary in readme and manifest.settings.soc in readme and "(--no-verify)" not in readme


def _check_chips_and_weights(manifests: dict[Path, Manifest]) -> None:
    first, by_chip = next(iter(manifests)), dict[str, Path]()
    for folder, manifest in manifests.items():
        soc = manifest.settings.soc
        if by_chip.setdefault(soc, folder) != folder:
            raise InputError(f"{by_chip[soc]} and {folder} are both for {soc}. Give one bundle for each chip.")
        if manifest.model.weights_identity != manifests[first].model.weights_identity:
            raise InputError(
                f"{first} and {folder} come from different checkpoints or adapters, and a release has one model. "
                "Export them from the same, or publish each to a target of its own."
            )
