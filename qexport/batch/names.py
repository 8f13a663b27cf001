"""The name of each job, which is also that of its bundle's folder."""

import re
from collections import defaultdict
from pathlib import Path

from qexport.host.cache import digest
from qexport.plan.options import ExportOptions
from qexport.quant_recipes.recipe import find_recipe

MAX_NAME_BYTES = 150


def folder_names(jobs: list[ExportOptions]) -> dict[ExportOptions, str]:
    """As a single export names its folder, and then the settings that tell namesakes apart."""
    names = {job: plain_name(job) for job in jobs}
    for group in _namesakes(names):
        differing = [key for key in ExportOptions.model_fields if len({getattr(job, key) for job in group}) > 1]
        for job in group:
            names[job] = _slug(names[job], *(_mark(job, key) for key in differing))
    for group in _namesakes(names):
        for job in group:
            names[job] += f"-{digest(job.model_dump())[:8]}"
    return names


def plain_name(job: ExportOptions) -> str:
    return job.out or _slug(Path(job.model).name, job.soc, _recipe_name(job), job.kind)


def _recipe_name(job: ExportOptions) -> str:
    return find_recipe(job.recipe).name if job.recipe else ""


def _mark(job: ExportOptions, key: str) -> str:
    value = getattr(job, key)
    if key == "model":  # its last part is in the name already, and only a Hub model's owner may be added
        return "" if Path(value).is_absolute() else Path(value).parent.name
    if isinstance(value, bool):
        return key if value else f"no-{key}"
    if isinstance(value, str):
        return value if key in ("soc", "mode") else f"{key}-{Path(value).name[:24]}"
    return "" if value is None else f"{key}{value}"


def _namesakes(names: dict[ExportOptions, str]) -> list[list[ExportOptions]]:
    groups = defaultdict(list)
    for job, name in names.items():
        groups[name.casefold()].append(job)  # some file systems ignore case
    return [group for group in groups.values() if len(group) > 1]


def _slug(*parts: str) -> str:
    name = re.sub(r"[^\w.]+", "-", "-".join(parts))
    return name.encode()[:MAX_NAME_BYTES].decode(errors="ignore").strip("-.")
