"""Which of a batch's bundles are already what their jobs would write, and which hold something that would be lost."""

from functools import cached_property
from pathlib import Path

from qexport.batch.jobs import Job
from qexport.batch.summary import JobResult
from qexport.bundle.float_model import remember_float_model
from qexport.bundle.manifest import AnyManifest, Manifest, read_any_manifest
from qexport.bundle.publishing import check_output, edited_file, write_manifest
from qexport.errors import InputError, QexportError
from qexport.events import Listener, ignore
from qexport.host.isolation import new_log, run_in_worker
from qexport.plan.plan import CompilePlan, Plan


def ready_to_publish(job: Job, folder: Path, manifest: AnyManifest) -> AnyManifest:
    """Mark a finished bundle as the batch's. The one that it replaces may have changed while the job ran."""
    if old := _existing_manifest(job):
        _check_unedited(job, old)
        _check_nothing_is_lost(job, old, manifest.model.weights_identity)
        if old.calibration.name == "wikitext" and manifest.calibration.fallback_reason:
            raise _kept(job, "it was calibrated on WikiText, which could not be downloaded for the new one")
    return write_manifest(folder, manifest.model_copy(update={"batch": job.batch}))


class Reruns:
    def __init__(self, on_cluster: bool) -> None:
        self._on_cluster = on_cluster
        self._identities: dict[str, str] = {}

    def without_work(self, job: Job) -> JobResult | None:
        """The result of a job that cannot run, whose bundle is up to date, or whose bundle must be kept."""
        try:
            plan = job.checked_plan
            if old := _existing_manifest(job):
                _check_unedited(job, old)
                weights = self._weights_identity(plan)
                if self._is_up_to_date(old, plan, weights):
                    if isinstance(plan, Plan):
                        remember_float_model(plan, weights)
                    return JobResult.of(job, old, status="up_to_date")
                _check_nothing_is_lost(job, old, weights)
            check_output(Path(plan.out), force=True)
        except QexportError as error:
            return JobResult.of(job, error)
        except OSError as error:
            return JobResult.of(job, QexportError(str(error)))
        return None

    def _weights_identity(self, plan: Plan | CompilePlan) -> str:
        if isinstance(plan, CompilePlan):
            return read_any_manifest(Path(plan.model)).model.weights_identity
        weights = f"{plan.source} {plan.adapter}"
        if weights not in self._identities:  # it reads the whole checkpoint
            self._identities[weights] = plan.weights_identity()
        return self._identities[weights]

    def _is_up_to_date(self, manifest: AnyManifest, plan: Plan | CompilePlan, weights_identity: str) -> bool:
        if _is_verified(manifest):  # it serves a job that asks for less, too
            plan = plan.model_copy(update={"verify": True})
        if not all(Path(plan.out, name).is_file() for name in manifest.files):
            return False
        if isinstance(plan, CompilePlan):  # which calibrates nothing, so no better text could change its bundle
            return manifest.fingerprint == plan.fingerprint()
        if manifest.fingerprint != plan.fingerprint(weights_identity):
            return False
        if manifest.calibration.fallback_reason is None:
            return True
        # What a node can download, only the node can find out.
        return not self._on_cluster and self._default_text_is_missing

    @cached_property
    def _default_text_is_missing(self) -> bool:
        return run_in_worker(_default_text_is_missing, ignore, new_log("text"))


def _default_text_is_missing(listener: Listener) -> bool:
    from qexport.data.lm_eval_tasks import load_tasks  # only the worker imports lm-eval
    from qexport.data.sources import DownloadError

    try:
        load_tasks(["wikitext"])
    except DownloadError:
        return True
    return False


def _existing_manifest(job: Job) -> AnyManifest | None:
    """Of the bundle in the job's folder, unless the job is forced to replace it."""
    try:
        return None if job.settings.force else read_any_manifest(Path(job.checked_plan.out))
    except InputError:  # `check_output` refuses a folder that is no bundle
        return None


def _is_verified(manifest: AnyManifest) -> bool:
    """Whether it was made with `verify`, which for a quantized model only measures its quality."""
    return (manifest.verification if isinstance(manifest, Manifest) else manifest.quality) is not None


def _check_unedited(job: Job, old: AnyManifest) -> None:
    if name := edited_file(Path(job.checked_plan.out), old):
        raise _kept(job, f"its {name} was changed after the export")


def _check_nothing_is_lost(job: Job, old: AnyManifest, weights_identity: str) -> None:
    plan = job.checked_plan
    if isinstance(old, Manifest) and plan.command == "quantize":
        raise _kept(job, "it is compiled, and this job would replace it by a model that is only quantized")
    if _is_verified(old) and not plan.verify:
        raise _kept(job, "it is verified, and this job would replace it by one that is not")
    if old.quality and isinstance(plan, CompilePlan) and read_any_manifest(Path(plan.model)).quality is None:
        raise _kept(job, "its quality was measured, and that of the model which this job compiles was not")
    if old.checksum is None:  # an earlier release wrote it, and did not say for which command
        return
    if old.batch is None:
        raise _kept(job, "a single export wrote it, with other settings")
    if old.batch != job.batch and (old.model.weights_identity, old.settings.soc) != (weights_identity, plan.soc):
        raise _kept(job, f"{old.batch} wrote it, for another model or chip")


def _kept(job: Job, reason: str) -> InputError:
    return InputError(
        f"The folder {job.checked_plan.out} is kept, since {reason}. "
        "Move it, or replace it with --force or with `force: true` in the job."
    )
