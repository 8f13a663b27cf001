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


def earlier_bundle(file, verified=False, **changes):
    """As the file's job would have left it, but for the changes."""
    plan = qexport.plan_batch(file, file.parent).jobs[0].plan.model_copy(update={"verify": verified})
    folder, stored = shutil.copytree(FIXTURE, file.parent / "job"), read_manifest(FIXTURE)
    own = {
        "fingerprint": plan.fingerprint(plan.weights_identity()),
        "verification": stored.verification if verified else None,
        "calibration": stored.calibration.model_copy(update={"fallback_reason": None}),
        "batch": file.name,
    }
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
def test_a_bundle_that_would_be_lost_is_kept_unless_forced(file, tmp_path, changes, edited, reason):
    folder = earlier_bundle(file, **changes)
    if edited:
        edit(folder / edited)
    before = {path: path.read_bytes() for path in folder.iterdir()}
    (job,) = qexport.export_batch(file, tmp_path, listener=stop_at_work).failed
    assert reason in job.error and "--force" in job.error
    assert {path: path.read_bytes() for path in folder.iterdir()} == before
    with pytest.raises(WorkBeganError):
        qexport.export_batch(file, tmp_path, force=True, listener=stop_at_work)


def test_a_verified_bundle_serves_a_job_without_verification(file, tmp_path):
    folder = earlier_bundle(file, verified=True)
    (job,) = qexport.export_batch(file, tmp_path, listener=stop_at_work).jobs
    assert (job.status, job.bundle) == ("up_to_date", str(folder))
    saved = json.loads((tmp_path / "summary.json").read_bytes())["jobs"][0]
    assert (saved["bundle"], saved["settings"]["model"]) == ("job", "tiny [modèle]")


@pytest.mark.parametrize(("changes", "missing"), [({"fingerprint": "other"}, "absent"), ({}, "model.pte")])
def test_a_stale_or_incomplete_bundle_of_the_batch_is_made_again(file, tmp_path, changes, missing):
    (earlier_bundle(file, **changes) / missing).unlink(missing_ok=True)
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
