"""`publish` through huggingface_hub, to a stand-in server on loopback."""

import json
import signal
import socket
import subprocess
import sys

import httpx2
import pytest
from huggingface_hub import constants

import qexport
from qexport import InputError, Notice, Progress, QexportError

from support.hub_server import READ_TOKEN, TOKEN, Refusal, Repository, serving
from support.inprocess import run
from support.releases import CHIPS, contents, downloaded, needed_of, sealed_bundle, sealed_bundles, serves

NAME = "acme/assistant"
TARGET = f"hf:{NAME}"


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """This process uploads with Git LFS, and one that it starts with Xet, which is huggingface_hub's default."""
    send = httpx2.HTTPTransport.handle_request

    def send_on_loopback(transport, request):
        assert request.url.host == "127.0.0.1"
        return send(transport, request)

    monkeypatch.setattr(httpx2.HTTPTransport, "handle_request", send_on_loopback)
    with serving() as hub:
        home = tmp_path / "hub"
        environment = {"HF_ENDPOINT": hub.url, "HF_HOME": str(home), "HF_HUB_OFFLINE": "0", "HF_TOKEN": TOKEN}
        environment |= {"HF_HUB_DISABLE_XET": "0", "HF_HUB_DISABLE_TELEMETRY": "1", "no_proxy": "127.0.0.1"}
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        # huggingface_hub read the environment when it was imported.
        settings = {"ENDPOINT": hub.url, "HF_TOKEN_PATH": str(home / "token"), "HF_HUB_OFFLINE": False}
        settings |= {"HF_HUB_DISABLE_XET": True, "HF_HUB_DISABLE_TELEMETRY": True}
        settings["HUGGINGFACE_CO_URL_TEMPLATE"] = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        yield hub


@pytest.fixture
def out(tmp_path):
    return sealed_bundles(tmp_path / "out")


def is_index_commit(step, body):
    return step == "commit" and b'"index.json"' in body


def test_three_chips_go_to_a_private_repository_as_they_do_to_a_folder(capsys, hub, out, tmp_path):
    result = run(capsys, "publish", out, "--to", TARGET, "--json")
    repository = hub.repositories[NAME]
    assert result.code == 0 and json.loads(result.out)["warnings"] == [] and TOKEN not in result.words
    assert repository.private and serves(repository.files, out)
    qexport.publish(out, tmp_path / "release")
    in_folder = {path: content for path, content in contents(tmp_path / "release").items() if path[0] != "."}
    assert repository.files == in_folder | {".gitattributes": b""}

    hub.writes.clear()
    assert qexport.publish(out, TARGET).new_bytes == 0 and not hub.writes


def test_a_kill_leaves_the_earlier_release_whole_and_a_rerun_finishes(hub, out, tmp_path):
    qexport.publish(out, TARGET)
    repository, newer = hub.repositories[NAME], sealed_bundles(tmp_path / "newer", weights="second")
    before = repository.files
    process = subprocess.Popen([sys.executable, "-m", "qexport", "publish", newer, "--to", TARGET])

    def kill_once_files_have_arrived(step, body):
        if repository.files != before:
            process.kill()

    hub.before = kill_once_files_have_arrived
    assert process.wait(300) == -signal.SIGKILL and hub.xorbs
    assert before.items() < repository.files.items() and serves(repository.files, out)
    assert qexport.publish(newer, TARGET).new_bytes == 0 and serves(repository.files, newer)
    assert serves(repository.files, out, index=before["index.json"])


def test_public_says_what_becomes_public_before_it_does(hub, out):
    notes = []
    listener = lambda event: isinstance(event, Notice) and notes.append((event.text, len(hub.writes)))  # noqa: E731
    result = qexport.publish(out, TARGET, public=True, listener=listener)
    assert not hub.repositories[NAME].private and serves(hub.repositories[NAME].files, out)
    assert notes == [(result.warnings[0], 0)] and "Anyone can read your system prompt" in result.warnings[0]


@pytest.mark.parametrize(("private", "message"), [(False, "add --public"), (True, "Drop --public")])
@pytest.mark.parametrize("appears_at", ["info", "create"])
def test_a_repository_of_the_other_visibility_is_left_alone(hub, out, private, message, appears_at):
    repository = Repository(private=private)
    hub.before = lambda step, body: step == appears_at and hub.repositories.setdefault(NAME, repository)
    with pytest.raises(InputError, match=message):
        qexport.publish(out, TARGET, public=private)
    assert set(hub.writes) <= {"create"} and len(repository.commits) == 1 and repository.private == private


@pytest.mark.parametrize("moment", [is_index_commit, lambda step, body: step == "lfs_batch"])
def test_a_release_that_comes_in_between_keeps_its_chips(hub, out, tmp_path, moment):
    qexport.publish([out / "SM8650", out / "SM8750"], tmp_path / "other")
    others = [contents(tmp_path / "other") | {"README.md": b"Ours"}]
    hub.before = lambda step, body: moment(step, body) and others and hub.repositories[NAME].commit(others.pop())
    assert qexport.publish(out / "SM8550", TARGET).kept == CHIPS[1:]
    assert serves(hub.repositories[NAME].files, out) and hub.repositories[NAME].files["README.md"] == b"Ours"


def test_a_repository_that_never_rests_ends_the_attempts(hub, out):
    hub.before = lambda step, body: is_index_commit(step, body) and hub.repositories[NAME].commit({})
    with pytest.raises(QexportError, match="during each of 8 attempts"):
        qexport.publish(out / "SM8550", TARGET)


@pytest.mark.parametrize(("ignored", "message"), [("files/", "did not arrive whole"), ("index", "did not take")])
def test_a_file_that_the_repository_ignores_fails_the_release(hub, out, ignored, message):
    repository = hub.repositories[NAME] = Repository(private=True, ignored=ignored)
    with pytest.raises(QexportError, match=message):
        qexport.publish(out / "SM8550", TARGET)
    assert "index.json" not in repository.files


@pytest.mark.parametrize("name", ["model.pte", "tokenizer.json"])
def test_a_file_that_changes_after_its_check_never_enters_the_index(hub, tmp_path, name):
    bundle = sealed_bundle(tmp_path / "bundle", "SM8550")
    original = (bundle / name).read_bytes()

    def change(event):
        if event == Progress("Check the bundles", finished=True):
            (bundle / name).write_bytes(original[::-1])

    with pytest.raises(QexportError, match="did not arrive whole"):
        qexport.publish(bundle, TARGET, listener=change)
    assert "index.json" not in hub.repositories[NAME].files
    (bundle / name).write_bytes(original)
    assert qexport.publish(bundle, TARGET).new_bytes == len(original)
    assert downloaded(hub.repositories[NAME].files, "SM8550") == needed_of(bundle)


def test_a_foreign_index_and_an_unfit_bundle_send_nothing(hub, out, tmp_path):
    with pytest.raises(InputError, match="unverified"):
        qexport.publish(sealed_bundle(tmp_path / "bundle", "SM8550", verification=None), TARGET)
    hub.repositories[NAME] = Repository(private=True)
    hub.repositories[NAME].commit({"index.json": b"[]"})
    with pytest.raises(InputError, match="did not write"):
        qexport.publish(out, TARGET)
    assert not hub.writes


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize(
    ("token", "message"),
    [("", "needs a token"), (READ_TOKEN, "403: You must use a write token"), ("hf_expired", "401: Invalid cred")],
)
def test_a_token_that_cannot_write_is_explained(capsys, monkeypatch, hub, out, exists, token, message):
    hub.repositories = {NAME: Repository(private=True)} if exists else {}
    monkeypatch.setenv("HF_TOKEN", token)
    monkeypatch.delenv("HUGGING_FACE_HUB_TOKEN", raising=False)
    result = run(capsys, "publish", out, "--to", TARGET)
    assert result.code == 2 and message in result.words and "HF_TOKEN" in result.words and "hf_" not in result.words


def test_a_hub_that_fails_or_is_out_of_reach_is_explained(capsys, monkeypatch, hub, out):
    def fail(step, body):
        if step == "lfs_upload":
            raise Refusal(507, "No room", "")

    def outcome():
        result = run(capsys, "publish", out, "--to", TARGET)
        assert "Traceback" not in result.words
        return result.code, result.words

    hub.before = fail
    code, words = outcome()
    assert code == 1 and "507 Insufficient Storage: No room" in words and len(hub.repositories[NAME].commits) == 1
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{closed.getsockname()[1]}")
        code, words = outcome()
    assert code == 1 and "Check the network" in words
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    code, words = outcome()
    assert code == 2 and "HF_HUB_OFFLINE" in words


@pytest.mark.parametrize("target", ["hf:", "hf:name", "hf://acme/name", "hf:a/b/c", "hf:a/b.git"])
def test_a_target_that_names_no_repository_is_refused(hub, out, target):
    with pytest.raises(InputError, match="Write hf:OWNER/NAME"):
        qexport.publish(out, target)
