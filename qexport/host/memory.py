"""How much memory this process may use. In a container that is less than the machine has."""

import os
from pathlib import Path

import psutil

from qexport.errors import InputError
from qexport.files.sizes import in_bytes

# Where the topmost control group has its limit, in version 2 and in version 1. A container's own is often that one.
LIMIT_FILES = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))
OWN_GROUPS = Path("/proc/self/cgroup")
LIMIT_VARIABLE = "QEXPORT_MEMORY"
HOST_SHARE = 0.8  # of the host's memory; the rest is for its other programs
LOGITS_AT_ONCE = 2**25


def total_memory() -> int:
    files = (top.parent / group / top.name for top in LIMIT_FILES for group in _groups())
    limits = [file.read_text().strip() for file in files if file.is_file()]
    return _chosen() or min([psutil.virtual_memory().total, *(int(limit) for limit in limits if limit != "max")])


def allowed_memory() -> int:
    """What a plan aims to stay within."""
    return _chosen() or int(HOST_SHARE * total_memory())


def free_memory() -> int:
    return min(psutil.virtual_memory().available, total_memory())


def _groups() -> set[Path]:
    """This process's control groups and all above them, any of which may limit it, as a job scheduler's does."""
    entries = (line.split(":", 2) for line in (OWN_GROUPS.read_text().splitlines() if OWN_GROUPS.exists() else ()))
    own = [Path(group.lstrip("/")) for _, controllers, group in entries if controllers in ("", "memory")]
    return {Path(), *own, *(parent for group in own for parent in group.parents)}


def _chosen() -> int | None:
    text = os.environ.get(LIMIT_VARIABLE, "").strip()
    try:
        return in_bytes(text) if text else None
    except ValueError as error:
        raise InputError(f"{LIMIT_VARIABLE} is {text[:40]!r}: {error}.") from error
