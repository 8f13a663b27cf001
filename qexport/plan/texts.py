"""The texts that an export calibrates and measures on, checked before any work."""

import functools
import os
import re
from pathlib import Path
from typing import NamedTuple

from qexport.data.folders import CALIBRATION, EVALUATION
from qexport.data.reading import HubData, data_files, data_identity, hub_data, read_data
from qexport.errors import InputError
from qexport.files.change_detection import Stamps
from qexport.files.paths import user_path
from qexport.files.textfile import check_regular_file
from qexport.plan.option_errors import blaming
from qexport.plan.options import ExportOptions

HUB_TIMEOUT_SECONDS = 10


class Texts(NamedTuple):
    calib_file: str | None
    calib_task: str | None
    eval_text: str | None
    calib_identity: str | None
    eval_identity: str | None


def plan_texts(options: ExportOptions) -> Texts:
    with blaming("calib"):
        calib_file, calib_task = _calibration_source(options.calib)
        calib = calib_file or (calib_task if hub_data(calib_task or "") else None)
        calib_identity = _identity(calib, CALIBRATION) if calib else None
    with blaming("eval_text"):
        eval_text = checked_data(options.eval_text, EVALUATION) if options.eval_text else None
        eval_identity = _identity(eval_text, EVALUATION) if eval_text else None
        texts = Texts(calib_file, calib_task, eval_text, calib_identity, eval_identity)
        if _evaluates_on_calibration_text(texts):
            raise InputError(
                "The evaluation text is the calibration text, which would flatter the result. "
                "Leave out --eval-text, and an unseen part of that text is used."
            )
    return texts


def checked_data(name: str, what: str) -> str:
    """A Hub data set's name, or the absolute path of a file or a folder that has been found readable."""
    if hub_data(name):
        return name
    path = user_path(name)
    if re.fullmatch(r"\w[\w.-]*/[\w-]+", name) and not os.path.lexists(path.parent):
        raise InputError(f"There is no {what} {path}. Check the path; for a data set on the Hub, write hf:{name}.")
    _identity(str(path), what)
    return str(path)


def _identity(name: str, what: str) -> str | None:
    """A digest of local data, or a Hub data set's commit."""
    if source := hub_data(name):
        return _commit(source)
    return _local_identity(Path(name), what, tuple(Stamps.of(data_files(Path(name))).files.items()))


@functools.lru_cache(maxsize=256)
def _local_identity(path: Path, what: str, stamps: object) -> str:
    """`stamps` is only a key: the jobs of a batch read a file once, unless it is written to."""
    return data_identity(read_data(path, what))


def _commit(source: HubData) -> str | None:
    """None if the Hub does not say. A plan can be made offline, and the export reports a failed download."""
    import httpx2
    from huggingface_hub import HfApi, errors

    if Path(source.repository).is_dir():  # `datasets` reads that instead
        return None
    if re.fullmatch("[0-9a-f]{40}", source.revision or ""):
        return source.revision
    try:
        return HfApi().dataset_info(source.repository, revision=source.revision, timeout=HUB_TIMEOUT_SECONDS).sha
    except errors.RevisionNotFoundError:
        raise InputError(
            f"The data set {source.repository} has no revision {source.revision}. Give a branch, a tag or a commit."
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise InputError(
            f"The Hub shows no data set {source.repository}. Check the name; if it is private or gated, set HF_TOKEN."
        ) from None
    except (errors.OfflineModeIsEnabled, httpx2.HTTPError):
        return None


def is_task_file(name: str) -> bool:
    return name.lower().endswith((".yaml", ".yml")) or "/" in name or os.sep in name


def checked_task(name: str) -> str:
    """An lm-eval task's name, or the absolute path of a task file."""
    if not is_task_file(name):
        return name
    check_regular_file(path := user_path(name), "task file")
    return str(path)


def _calibration_source(calib: str | None) -> tuple[str | None, str | None]:
    """A file or a folder, or else the name of an lm-eval task or of a Hub data set."""
    if calib is None:
        return None, None
    if calib.lower() == "wikitext" and not Path(calib).is_file():  # even beside a folder of that name
        return None, "wikitext"
    if hub_data(calib) or (re.fullmatch(r"[\w-]{1,100}", calib) and not os.path.lexists(calib)):
        return None, calib
    return checked_data(calib, CALIBRATION), None


def _evaluates_on_calibration_text(texts: Texts) -> bool:
    if evaluation := hub_data(texts.eval_text or ""):
        calibration = hub_data(texts.calib_task or "")
        if calibration is None:
            return False
        if texts.eval_identity and texts.eval_identity == texts.calib_identity:  # two names of one commit
            calibration = calibration._replace(revision=evaluation.revision)
        # With no split named, calibration takes `train` and evaluation never does.
        return evaluation == calibration._replace(split=calibration.split or "train")
    return texts.eval_text is not None and texts.eval_identity == texts.calib_identity
