"""From the cells of a matrix to plans, with each mistake traced to its key."""

import functools
import re
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from qexport.batch.file import BatchFile, Request
from qexport.batch.names import plain_name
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
from qexport.plan.plan import Plan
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
)
MAX_NAME_BYTES = 100


class Checker:
    """A wrong setting is a mistake in the file. A damaged or unreachable checkpoint only fails its jobs."""

    def __init__(self, file: BatchFile) -> None:
        self._file = file
        # A matrix repeats its values, and looking one up may ask the Hub.
        self._find_model = functools.cache(_find_model)
        self._adapter_mistake = functools.cache(_adapter_mistake)

    def check(self, request: Request) -> tuple[ExportOptions, Plan | QexportError] | None:
        """The job's options, with its plan or what stops it; None after a mistake."""
        malformed = _malformed(request.values)
        unjudged = malformed.keys() | {key for cause, key in DEPENDS_ON if cause in malformed}
        checks = Checks(stop_at_first=False)
        options, outcome = self._plan(_without(request.values, unjudged), "model" not in unjudged, checks)
        mistakes = malformed | {error.key: str(error) for error in checks.mistakes if error.key not in unjudged}
        if "max_size" in mistakes.keys() - malformed.keys():  # one budget may stand for a whole matrix
            mistakes["max_size"] += f" The job is {plain_name(_in_one_spelling(options))}."
        for key, text in mistakes.items():
            self._file.blame(request, key or "model", text)
        return None if mistakes or outcome is None else (_in_one_spelling(options), outcome)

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


def _in_one_spelling(options: ExportOptions) -> ExportOptions:
    soc = find_soc(options.soc)
    prefill = None if options.file_mode == "kv" else options.prefill
    return options.model_copy(
        update={
            "soc": soc.name,
            "recipe": options.recipe or soc.default_recipe,
            "prefill": prefill,
            "mode": options.file_mode,
        }
    )
