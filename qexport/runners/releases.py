"""ExecuTorch's releases, and what differs between them."""

import re

from qexport.errors import InputError

# The oldest release that reads a mask of each rank. No runner checks the rank: a wrong one is misread.
OLDEST_RUNNER = {3: "1.1", 4: "1.4"}
OLDEST_BY_MODEL_VERSION = {"gemma4": "1.5"}  # older ones abort on the name
ROW_SIZE_BY_LAYER_FROM = "1.5"  # older ones take the first layer's head size for all
# Releases up to this one are built against this QNN, which refuses a file from a newer compiler.
LAST_RELEASE_ON_OLD_QNN, OLD_QNN = (1, 5), "2.37"


def version_tuple(text: str, what: str = "version") -> tuple[int, int]:
    found = re.fullmatch(r"v?(\d{1,3})\.(\d{1,3})(\.[\w.+-]*)?", text.strip().lower())
    if not found:
        raise InputError(f"The {what} {text!r} is not a version. Write it as major.minor, such as 1.4 or 2.37.")
    return int(found[1]), int(found[2])


def latest(*releases: str) -> str:
    return max(releases, key=version_tuple)


def oldest_for_versions(*model_versions: str) -> str:
    """The oldest release that knows each decoder_model_version."""
    return latest(*(OLDEST_BY_MODEL_VERSION.get(name, OLDEST_RUNNER[3]) for name in model_versions))


def predates(runtime: str | None, release: str) -> bool:
    return runtime is not None and version_tuple(runtime) < version_tuple(release)


def mask_rank_of(runtime: str | None) -> int:
    """The rank of the mask that an ExecuTorch release's runner reads."""
    if runtime is None:
        return 4
    release = version_tuple(runtime, "runtime")
    if release < (1, 1):
        raise InputError(
            f"The runtime {runtime} is too old: its runner wants a cache tensor for every head, "
            "a layout that qexport does not write. Use ExecuTorch 1.1 or later."
        )
    return 3 if release < (1, 4) else 4
