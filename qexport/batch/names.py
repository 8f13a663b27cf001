"""The name of each job, which is also that of its bundle's folder."""

import re
from collections import defaultdict
from pathlib import Path

from qexport.bundle.stored import StoredModel
from qexport.host.cache import digest
from qexport.plan.options import REFUSED, ExportOptions
from qexport.quant_recipes.recipe import find_recipe

MAX_NAME_BYTES = 150


def folder_names(plain_names: dict[ExportOptions, str]) -> dict[ExportOptions, str]:
    """The plain names, and then the settings that tell namesakes apart."""
    names = dict(plain_names)
    for group in _namesakes(names):
        differing = _differing(group)
        for job in group:
            names[job] = _slug(names[job], *(_mark(job, key) for key in differing if _uses(job, key)))
    for group in _namesakes(names):
        flags = {"verify", "force"}.difference(_differing(group))  # --no-verify and --force rename nothing
        for job in group:
            names[job] += f"-{digest(job.model_dump(exclude=flags))[:8]}"
    return names


def plain_name(job: ExportOptions, stored: StoredModel | None) -> str:
    """As the job's command names its folder. `stored` is what a `compile` job starts from."""
    if job.out:
        return job.out
    if stored:
        return _slug(Path(stored.manifest.model.location).name, job.soc, stored.manifest.recipe.name, job.kind)
    if job.command == "quantize":
        return _slug(Path(job.model).name, _recipe_name(job), "quantized")
    return _slug(Path(job.model).name, job.soc, _recipe_name(job), job.kind)


def _differing(group: list[ExportOptions]) -> list[str]:
    keys = ExportOptions.model_fields
    return [key for key in keys if len({getattr(job, key) for job in group if _uses(job, key)}) > 1]


def _uses(job: ExportOptions, key: str) -> bool:
    return key not in REFUSED.get(job.command, ())


def _recipe_name(job: ExportOptions) -> str:
    return find_recipe(job.recipe).name if job.recipe else ""


def _mark(job: ExportOptions, key: str) -> str:
    value = getattr(job, key)
    if key == "model" and job.command == "compile":
        return Path(value).name[:48]
    if key == "model":  # its last part is in the name already, and only a Hub model's owner may be added
        return "" if Path(value).is_absolute() else Path(value).parent.name
    if key in ("system", "template_option"):  # the user's own text
        return f"{key}-{digest(value)[:8]}" if value else ""
    if isinstance(value, bool):
        return key if value else f"no-{key}"
    if isinstance(value, str):
        return value if key in ("command", "soc", "mode") else f"{key}-{Path(value).name[:24]}"
    return "" if value is None else f"{key}{value}"


def _namesakes(names: dict[ExportOptions, str]) -> list[list[ExportOptions]]:
    groups = defaultdict(list)
    for job, name in names.items():
        groups[name.casefold()].append(job)  # some file systems ignore case
    return [group for group in groups.values() if len(group) > 1]


def _slug(*parts: str) -> str:
    name = re.sub(r"[^\w.]+", "-", "-".join(parts))
    return name.encode()[:MAX_NAME_BYTES].decode(errors="ignore").strip("-.")
