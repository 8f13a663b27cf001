"""From the cells of a matrix to plans, with each mistake traced to its key."""

import functools
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from qexport.batch.file import BatchFile, Request
from qexport.batch.names import plain_name
from qexport.bundle.compile_plan import try_compile_plan
from qexport.bundle.manifest import read_any_manifest
from qexport.bundle.stored import StoredModel
from qexport.checkpoints.architecture import read_architecture
from qexport.checkpoints.source import (
    ADAPTER_CONFIG,
    NO_ADAPTER,
    check_tokenizer,
    check_weights,
    locate,
    means_no_adapter,
)
from qexport.errors import InputError, QexportError
from qexport.files.schema import problems
from qexport.plan.option_errors import Checks
from qexport.plan.options import MIN_CONTEXT, ExportOptions
from qexport.plan.plan import CompilePlan, Plan
from qexport.plan.planning import check_settings, try_plan
from qexport.quant_recipes.socs import all_socs, find_soc

# The second of each pair cannot be judged while the first is malformed.
DEPENDS_ON = (
    ("soc", "recipe"),
    ("context", "prefill"),
    ("mode", "prefill"),
    ("layout", "prefill"),
    ("layout", "context"),
    ("revision", "model"),
    ("command", "model"),
)
MAX_NAME_BYTES = 100
USE_EXPORT = "To quantize and compile in one batch, use `command: export`: its jobs share their quantization."


class Checked(NamedTuple):
    request: Request
    options: ExportOptions
    name: str  # which other jobs may have too
    outcome: Plan | CompilePlan | QexportError  # its plan, or what stops it


class Checker:
    """A wrong setting is a mistake in the file. A damaged or unreachable model only fails its jobs."""

    def __init__(self, file: BatchFile) -> None:
        self._file = file
        # A matrix repeats its values, and looking one up may ask the Hub or read a whole folder.
        self._find_model = functools.cache(_find_model)
        self._find_stored = functools.cache(_find_stored)
        self._adapter_mistake = functools.cache(_adapter_mistake)

    def check(self, request: Request) -> Checked | None:
        """None after a mistake."""
        malformed = _malformed(request.values)
        unjudged = malformed.keys() | {key for cause, key in DEPENDS_ON if cause in malformed}
        options, checks = _without(request.values, unjudged), Checks(stop_at_first=False)
        outcome: Plan | CompilePlan | QexportError | None
        if options.command == "compile" and "model" not in unjudged:
            stored, outcome = self._compile_plan(options, checks)
        else:
            stored, (options, outcome) = None, self._plan(options, "model" not in unjudged, checks)
        mistakes = dict(malformed)
        for error in checks.mistakes:
            # `recipe: auto` brings a max_kl that the file does not give.
            if error.key not in unjudged and (error.key != "max_kl" or "max_kl" in request.values):
                mistakes.setdefault(error.key or "model", str(error))
        if "max_size" in mistakes.keys() - malformed.keys():  # one budget may stand for a whole matrix
            mistakes["max_size"] += f" The job is {plain_name(_in_one_spelling(options), stored)}."
        for key, text in mistakes.items():
            self._file.blame(request, key, text)
        if mistakes or outcome is None:
            return None
        options = _in_one_spelling(options)
        return Checked(request, options, plain_name(options, stored), outcome)

    def _compile_plan(
        self, options: ExportOptions, checks: Checks
    ) -> tuple[StoredModel | None, CompilePlan | QexportError | None]:
        found = checks.run("model", self._find_stored, options.model)
        if found is None:
            check_settings(options, checks)
            return None, None
        stored, damage = found
        plan = try_compile_plan(options.model_copy(update={"out": None}), stored, checks)
        return stored, damage or plan

    def _plan(
        self, options: ExportOptions, has_model: bool, checks: Checks
    ) -> tuple[ExportOptions, Plan | QexportError | None]:
        if options.adapter and (text := self._adapter_mistake(options.adapter)):
            checks.mistakes.append(InputError(text, key="adapter"))
            options = options.model_copy(update={"adapter": NO_ADAPTER})
        found, failure = self._find_model(options.model, options.revision) if has_model else ({}, None)
        if isinstance(failure, InputError):
            checks.mistakes.append(failure)
        options = options.model_copy(update=found)
        try:
            if has_model and not failure:
                # `out` names a folder inside the batch's own, and is no path.
                return options, try_plan(options.model_copy(update={"out": None}), checks)
            check_settings(options, checks)
        except QexportError as error:
            return options, error
        return options, failure


def _malformed(values: dict[str, Any]) -> dict[str, str]:
    """What is wrong with each value on its own, by its key."""
    wrong = {}
    try:
        ExportOptions.model_validate(values)
    except ValidationError as error:
        wrong = {str(place[0]): text for place, text in problems(error)}
    wrong |= {key: "the value holds a NUL. Remove it." for key, value in values.items() if "\0" in str(value)}
    if "out" not in wrong and (name := values.get("out")) and not _is_folder_name(name):
        wrong["out"] = f"{name!r} cannot name a folder inside the batch's output. Use a short, plain name."
    return wrong


def _is_folder_name(name: str) -> bool:
    is_plain = re.fullmatch(r"(?!\.)[^/\\\x00-\x1f\x7f-\x9f]+", name) is not None
    is_plain &= Path(name).name == name  # on Windows, C:name is on another drive
    return is_plain and len(name.encode()) <= MAX_NAME_BYTES and name.lower() != "summary.json"


def _without(values: dict[str, Any], unjudged: set[str]) -> ExportOptions:
    """The sound values as options, so that conflicts among them show before the others are mended."""
    stand_ins = {"model": "unknown", "soc": next(iter(all_socs())), "context": MIN_CONTEXT}
    sound = {key: value for key, value in values.items() if key not in unjudged}
    if unjudged:
        sound.pop("max_size", None)  # the size depends on all of them
    return ExportOptions.model_validate({key: stand_ins[key] for key in stand_ins.keys() & unjudged} | sound)


def _adapter_mistake(name: str) -> str | None:
    try:
        if not means_no_adapter(name):
            locate(name, config=ADAPTER_CONFIG)
    except QexportError as error:
        return str(error) if isinstance(error, InputError) else None
    return None


def _find_model(name: str, revision: str | None) -> tuple[dict[str, str | None], QexportError | None]:
    """The options that pin the model, so that all its jobs use one commit, and what is wrong with it."""
    try:
        source, config = locate(name, revision)
        read_architecture(config, name)
    except QexportError as error:
        return {}, error
    found = {"model": source.location, "revision": source.revision}
    try:
        if source.revision is None:
            check_weights(Path(source.location))
            check_tokenizer(Path(source.location))
    except InputError as error:
        return found, QexportError(str(error))
    return found, None


def _find_stored(folder: str) -> tuple[StoredModel, QexportError | None]:
    """The model that a `compile` job starts from, and what is wrong with its files."""
    if not os.path.lexists(folder):
        raise InputError(
            f"The folder {folder} does not exist, and compile needs a quantized model or a bundle "
            f"before the batch starts. {USE_EXPORT}"
        )
    described = StoredModel(Path(folder), read_any_manifest(Path(folder)))
    try:
        return StoredModel.open(folder), None
    except (InputError, OSError) as error:
        return described, QexportError(str(error))


def _in_one_spelling(options: ExportOptions) -> ExportOptions:
    soc = find_soc(options.soc)
    prefill = None if options.file_mode == "kv" else options.prefill
    return options.model_copy(
        update={
            "soc": soc.name,
            "recipe": None if options.command == "compile" else options.recipe or soc.default_recipe,
            "prefill": prefill,
            "mode": options.file_mode,
        }
    )
