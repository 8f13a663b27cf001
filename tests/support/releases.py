"""Sealed bundles that took no export, and a release as an app reads it."""

import hashlib
import json
import random
import re
import shutil
from pathlib import Path

from qexport.bundle.manifest import read_manifest
from qexport.bundle.publishing import seal
from qexport.data.preamble import Preamble

FIXTURES = Path(__file__).parent.parent / "fixtures"
CHIPS = ["SM8550", "SM8650", "SM8750"]
APP_NEEDS = ["app/Conversation.kt", "app/qexport.json", "model.pte", "tokenizer.json", "tokenizer_config.json"]


def sealed_bundle(folder, soc, weights="first", system="Be brief.", settings=None, **changes):
    """The stored bundle with another model.pte, which is the size of the quantized model, as a real one is."""
    shutil.copytree(FIXTURES / "bundle-format-1", folder)
    program, manifest = folder / "model.pte", read_manifest(folder)
    program.write_bytes(random.Random(soc + weights).randbytes(manifest.files["quantized.safetensors"].bytes))
    Preamble(system=system).store_in(folder)
    (folder / "app/Conversation.kt").write_text("class Conversation\n")
    changes["model"] = manifest.model.model_copy(update={"weights_identity": weights})
    hybrid = {"soc": soc, "mode": "hybrid", "prefill": 16}
    changes["settings"] = manifest.settings.model_copy(update=hybrid | (settings or {}))
    seal(folder, manifest.model_copy(update=changes))
    return folder


def sealed_bundles(out, **options):
    for soc in CHIPS:
        sealed_bundle(out / soc, soc, **options)
    return out


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def downloaded(release, reported, index=None):
    """What an app on that chip stores, by the manual's steps. `release` maps paths to bytes."""
    index = json.loads(index or release["index.json"])
    stored = {}
    for file in index["chips"][re.sub(index["speed_bin"], "", reported)]["files"]:
        content = stored[file["name"]] = release[file["path"]]
        assert (len(content), hashlib.sha256(content).hexdigest()) == (file["bytes"], file["sha256"])
    return stored


def needed_of(bundle):
    return {name: (bundle / name).read_bytes() for name in APP_NEEDS}


def serves(release, out, index=None):
    return all(downloaded(release, soc, index) == needed_of(out / soc) for soc in CHIPS)
