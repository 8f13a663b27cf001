"""What a batch makes of the files that are in its folder already."""

import json
import shutil
from pathlib import Path

import pytest

import qexport
from qexport.batch.reruns import ready_to_publish
from qexport.bundle.manifest import read_manifest
from qexport.bundle.publishing import write_manifest

from support.checkpoints import prose
from support.inprocess import run
from support.wikitext import local_wikitext

FIXTURE = Path(__file__).parents[1] / "fixtures/bundle-format-1"
OTHER_MODEL = read_manifest(FIXTURE).model.model_copy(update={"weights_identity": "other"})


@pytest.fixture
def file(checkpoint, tmp_path):
    job = {"model": str(checkpoint), "soc": "SM8550", "mode": "kv", "context": 64, "calib_tokens": 128, "out": "job"}
    (tmp_path / "batch.yaml").write_text(json.dumps({"jobs": [job | {"verify": False}]}))
    return tmp_path / "batch.yaml"


@pytest.mark.parametrize("content", [b'{"accuracy": 0.9}', b'{"format_version": 1, "jobs": []}', b"\xff", b""])
@pytest.mark.parametrize("flags", [[], ["--dry-run"]])
def test_a_summary_of_the_users_own_is_kept(capsys, file, tmp_path, content, flags):
    (tmp_path / "job").write_text("in the way, so that nothing is exported")
    (tmp_path / "summary.json").write_bytes(content)
    result = run(capsys, "batch", file, "--out", tmp_path, *flags)
    assert (tmp_path / "summary.json").read_bytes() == content
    assert result.code == 2 and "summary.json is not a batch's summary" in result.err


def test_failed_jobs_leave_one_json_document_which_a_rerun_replaces(capsys, file, tmp_path):
    (tmp_path / "job").write_text("mine")
    for _ in range(2):
        result = run(capsys, "batch", file, "--out", tmp_path, "--json")
        document = json.loads(result.out)
        assert (result.code, document["error"]["kind"], document["jobs"][0]["error_kind"]) == (1, "failure", "input")
        assert "1 of 1 jobs failed.\njob: The output" in document["error"]["message"]


class WorkBeganError(Exception):
    pass


def stop_at_work(name, event):
    if isinstance(event, qexport.Progress):
        raise WorkBeganError


def change_job(file, **changes):
    """None removes a key."""
    job = json.loads(file.read_text())["jobs"][0] | changes
    file.write_text(json.dumps({"jobs": [{key: value for key, value in job.items() if value is not None}]}))


@pytest.fixture(params=["export", "quantize", "compile"])
def any_file(request, file):
    change_job(file, command=request.param)
    if request.param == "compile":
        stored = shutil.copytree(FIXTURE, file.parent / "stored")
        change_job(file, model=str(stored), context=None, calib_tokens=None)
    return file


def earlier_bundle(file, verified=False, **changes):
    """As the file's job would have left it, but for the changes."""
    plan = qexport.plan_batch(file, file.parent).jobs[0].plan.model_copy(update={"verify": verified})
    folder, stored = shutil.copytree(FIXTURE, file.parent / "job"), read_manifest(FIXTURE)
    own = {
        "fingerprint": plan.fingerprint() if plan.command == "compile" else plan.fingerprint(plan.weights_identity()),
        "calibration": stored.calibration.model_copy(update={"fallback_reason": None}),
        "batch": file.name,
    }
    if plan.command == "quantize":
        (folder / "model.pte").unlink()
        own["files"] = {name: record for name, record in stored.files.items() if name != "model.pte"}
        stored = stored.quantized()
    if not verified:
        own["quality" if plan.command == "quantize" else "verification"] = None
    write_manifest(folder, stored.model_copy(update=own | changes))
    return folder


def edit(file):
    file.write_bytes(file.read_bytes().replace(b"{", b'{"mine": 1,', 1) + b"\n")


@pytest.mark.parametrize(
    ("changes", "edited", "reason"),
    [
        ({}, "README.md", "its README.md was changed"),
        ({"fingerprint": "other"}, "tokenizer_config.json", "its tokenizer_config.json was changed"),
        ({"fingerprint": "other"}, "manifest.json", "its manifest.json was changed"),
        ({"fingerprint": "other", "verified": True}, None, "it is verified"),
        ({"fingerprint": "other", "batch": None}, None, "a single export wrote it"),
        (
            {"fingerprint": "other", "batch": "theirs.yaml", "model": OTHER_MODEL},
            None,
            "theirs.yaml wrote it, for another model",
        ),
    ],
)
def test_a_bundle_that_would_be_lost_is_kept_unless_forced(any_file, tmp_path, changes, edited, reason):
    folder = earlier_bundle(file := any_file, **changes)
    if edited:
        edit(folder / edited)
    before = {path: path.read_bytes() for path in folder.iterdir()}
    (job,) = qexport.export_batch(file, tmp_path, listener=stop_at_work).failed
    assert reason in job.error and "--force" in job.error
    assert {path: path.read_bytes() for path in folder.iterdir()} == before
    with pytest.raises(WorkBeganError):
        qexport.export_batch(file, tmp_path, force=True, listener=stop_at_work)


def test_a_verified_bundle_serves_a_job_without_verification(any_file, tmp_path):
    folder = earlier_bundle(file := any_file, verified=True)
    (job,) = qexport.export_batch(file, tmp_path, listener=stop_at_work).jobs
    assert (job.status, job.bundle) == ("up_to_date", str(folder))
    saved = json.loads((tmp_path / "summary.json").read_bytes())["jobs"][0]
    model = "stored" if job.settings.command == "compile" else "tiny [modèle]"
    assert (saved["bundle"], saved["settings"]["model"]) == ("job", model)
    main_file = "quantized.safetensors" if job.settings.command == "quantize" else "model.pte"
    assert saved["size_bytes"] == (folder / main_file).stat().st_size


def test_a_bundle_is_not_replaced_by_a_quantized_model(file, tmp_path):
    earlier_bundle(file)
    change_job(file, command="quantize")
    (job,) = qexport.export_batch(file, tmp_path, listener=stop_at_work).failed
    assert "only quantized" in job.error


@pytest.mark.parametrize("any_file", ["compile"], indirect=True)
def test_a_compile_job_follows_its_folder(any_file, tmp_path, monkeypatch):
    def rerun():
        return qexport.export_batch(any_file, tmp_path, listener=stop_at_work).jobs[0]

    source = read_manifest(FIXTURE)
    earlier_bundle(any_file, calibration=source.calibration.model_copy(update={"fallback_reason": "offline"}))
    local_wikitext(tmp_path, monkeypatch, [{"page": prose()}])
    assert rerun().status == "up_to_date"
    write_manifest(tmp_path / "stored", source.model_copy(update={"quality": None}))
    assert "its quality was measured" in rerun().error
    write_manifest(tmp_path / "stored", source.model_copy(update={"fingerprint": "other"}))
    with pytest.raises(WorkBeganError):
        rerun()


def test_only_a_batch_that_compiles_needs_qnn(file, tmp_path, monkeypatch):
    monkeypatch.setenv("QNN_SDK_ROOT", str(tmp_path))  # which holds no QNN
    with pytest.raises(qexport.InputError, match="The QNN library"):
        qexport.export_batch(file, tmp_path)
    change_job(file, command="quantize")
    earlier_bundle(file)
    assert qexport.export_batch(file, tmp_path).jobs[0].status == "up_to_date"


@pytest.mark.parametrize(("changes", "missing"), [({"fingerprint": "other"}, "absent"), ({}, "tokenizer.json")])
def test_a_stale_or_incomplete_bundle_of_the_batch_is_made_again(any_file, tmp_path, changes, missing):
    (earlier_bundle(file := any_file, **changes) / missing).unlink(missing_ok=True)
    with pytest.raises(WorkBeganError):
        qexport.export_batch(file, tmp_path, listener=stop_at_work)


def test_a_bundle_that_is_edited_while_its_job_runs_is_kept(file, tmp_path):
    (job,) = qexport.plan_batch(file, tmp_path).jobs
    edit(earlier_bundle(file) / "README.md")
    with pytest.raises(qexport.InputError, match=r"README\.md was changed"):
        ready_to_publish(job, shutil.copytree(FIXTURE, tmp_path / "new"), read_manifest(FIXTURE))


def test_fallback_text_does_not_replace_wikitext(file, tmp_path):
    (job,), stored = qexport.plan_batch(file, tmp_path).jobs, read_manifest(FIXTURE)
    earlier_bundle(file, calibration=stored.calibration.model_copy(update={"source": "task", "name": "wikitext"}))
    offline = stored.calibration.model_copy(update={"fallback_reason": "wikitext could not be downloaded"})
    with pytest.raises(qexport.InputError, match="calibrated on WikiText"):
        ready_to_publish(job, tmp_path, stored.model_copy(update={"calibration": offline}))


def test_a_bundle_on_fallback_text_is_up_to_date_only_while_wikitext_is_missing(file, tmp_path, monkeypatch):
    calibration = read_manifest(FIXTURE).calibration.model_copy(
        update={"fallback_reason": "wikitext could not be downloaded"}
    )
    earlier_bundle(file, calibration=calibration)
    summary = qexport.export_batch(file, tmp_path)
    assert summary.jobs[0].status == "up_to_date" and "error" not in summary.model_dump()

    local_wikitext(tmp_path, monkeypatch, [{"page": prose()}])
    with pytest.raises(WorkBeganError):
        qexport.export_batch(file, tmp_path, listener=stop_at_work)


@pytest.mark.slow
def test_a_rerun_replaces_fallback_text_by_wikitext(file, tmp_path, monkeypatch):
    def rerun():
        (job,) = qexport.export_batch(file, tmp_path).jobs
        return job.status, qexport.Bundle.open(job.bundle).manifest.calibration.source

    assert rerun() == ("exported", "sampled")
    local_wikitext(tmp_path, monkeypatch, [{"page": prose()}])
    assert [rerun(), rerun()] == [("exported", "task"), ("up_to_date", "task")]
