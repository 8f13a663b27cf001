"""Hub repositories, against a stand-in server on loopback."""

import collections
import hashlib
import http.server
import json
import os
import re
import shutil
import subprocess
import sys
import threading

import pytest
from safetensors.numpy import save_file

COMMIT, TOKEN = "a" * 40, "hf_notARealToken1234567890"


@pytest.fixture
def hub(checkpoint, tmp_path):
    """The environment of a client of a Hub that has `org/tiny`, at the branches main and v2, and `org/gated`.

    Each folder in `tmp_path/org` is a repository too, and `org/status-N` answers with that status.
    """
    requests = collections.Counter()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            path = self.path.partition("?")[0]
            if "/org/dropped" in path:
                return self.connection.close()
            if "/org/hangs" in path:
                return released.wait(60)
            if "/org/gated" in path:
                return self.reply(403, error="GatedRepo")
            if "/datasets/" in path:
                return self.reply(403)
            repository = path.partition("/org/")[2].partition("/")[0]
            folder = checkpoint if repository in ("tiny", "busy", "unlisted") else tmp_path / "org" / repository
            requests[repository] += 1
            if repository.startswith("status-"):
                return self.reply(int(repository[-3:]), message="The reason")
            if (repository == "busy" and requests[repository] < 5) or "/api/models/org/unlisted" in path:
                return self.reply(429, message="Slow down")
            if not folder.is_dir():
                return self.reply(404, error="RepoNotFound")
            if path.startswith("/api/"):
                files = [
                    {
                        "type": "file",
                        "path": file.name,
                        "rfilename": file.name,
                        "size": file.stat().st_size,
                        "oid": etag(file.read_bytes()),
                    }
                    for file in folder.iterdir()
                ]
                listing = files if "/tree/" in path else {"id": "org/tiny", "sha": COMMIT, "siblings": files}
                return self.reply(200, json.dumps(listing).encode())
            revision, name = path.split("/")[-2:]
            if revision not in ("main", "v2", COMMIT):
                return self.reply(404, error="RevisionNotFound")
            if not (folder / name).is_file():
                return self.reply(404, error="EntryNotFound")
            return self.reply(200, (folder / name).read_bytes())

        do_HEAD = do_GET

        def reply(self, status, body=b"", error="", message=""):
            self.send_response(status)
            headers = {"Content-Length": len(body), "ETag": etag(body), "X-Repo-Commit": COMMIT, "X-Error-Code": error}
            for name, value in (headers | {"X-Error-Message": message}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        def log_message(self, *arguments):
            pass

    def etag(body):
        return hashlib.sha256(body).hexdigest()

    released = threading.Event()
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield os.environ | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_ETAG_TIMEOUT": "1",
            "HF_TOKEN": TOKEN,
        }
        released.set()
        server.shutdown()


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["org/gated"], 2, "hf auth login"),
        (["org/absent"], 2, "neither a folder nor a repository"),
        (["org/tiny", "--revision", "v3"], 2, "no such revision"),
        (["org/dropped"], 1, "could not be downloaded"),
        (["org/hangs"], 1, "could not be downloaded"),
    ],
)
def test_each_hub_failure_has_its_message(cli, hub, tmp_path, arguments, code, message):
    result = cli(*arguments, "--soc", "SM8550", "--out", tmp_path / "out", env=hub)
    assert (result.returncode, message in result.stderr, "Traceback" in result.stderr) == (code, True, False)
    assert not (tmp_path / "out").exists()


PLAN_EACH = """
import json, sys, time
import qexport

time.sleep = lambda seconds: None  # between the library's retries
for model, adapter in json.loads(sys.argv[1]):
    try:
        plan = qexport.plan_export(model, "SM8550", context=64, adapter=adapter)
        print("planned", plan.adapter and plan.adapter.location)
    except qexport.QexportError as error:
        print(error.exit_code, error)
"""


def assert_plans(hub, cases):
    """`cases` has a pattern for the outcome of each model and adapter. One process plans them all."""
    command = [sys.executable, "-c", PLAN_EACH, json.dumps(list(cases))]
    result = subprocess.run(command, env=hub, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    for pattern, line in zip(cases.values(), result.stdout.splitlines(), strict=True):
        assert re.match(pattern, line) and "Check the network" not in line, line


def test_the_hubs_status_and_message_are_given_after_its_retries(hub):
    cases = {
        ("org/status-403", None): "1 .*403 Forbidden: The reason.*token",
        ("org/status-429", None): "1 .*429 Too Many Requests: The reason.*later",
        ("org/tiny", "org/status-503"): "1 .*503 Service Unavailable: The reason.*later",
        ("org/unlisted", None): "1 .*429 Too Many Requests: Slow down",
        ("org/busy", None): "planned",
    }
    assert_plans(hub, cases)


def test_a_repository_is_recognized_as_a_folder_is(hub, checkpoint, tmp_path):
    for name in ("both", "lora", "gguf"):
        (tmp_path / "org" / name).mkdir(parents=True)
    (tmp_path / "org/gguf/tiny.Q4_K_M.gguf").touch()
    for name in ("both", "lora"):
        config = {"peft_type": "LORA", "base_model_name_or_path": "org/tiny"}
        (tmp_path / "org" / name / "adapter_config.json").write_text(json.dumps(config))
        save_file({}, tmp_path / "org" / name / "adapter_model.safetensors")
    for name in ("both", "mirror", "tuned", "embedder"):
        shutil.copytree(checkpoint, tmp_path / "org" / name, dirs_exist_ok=True)
    (tmp_path / "org/embedder/modules.json").write_text("[]")
    save_file({}, tmp_path / "org/tuned/model.safetensors")
    cases = {
        ("org/both", None): "2 .*--adapter org/both.*--adapter none",
        ("org/both", "none"): "planned None",
        ("org/both", "org/both"): "planned org/both",
        ("org/lora", None): r"2 .*a PEFT adapter.*\(org/tiny\)",
        ("org/gguf", None): "2 .*GGUF",
        ("org/embedder", None): "2 .*sentence-transformers",
        ("org/tuned", "org/lora"): "2 .*was trained on org/tiny",
        ("org/mirror", "org/lora"): "planned org/lora",
        (str(tmp_path / "org/mirror"), "org/lora"): "planned org/lora",
    }
    assert_plans(hub, cases)


def test_a_hub_that_refuses_a_data_set_is_a_failed_download(hub):
    script = "from qexport.data.lm_eval_tasks import load_tasks; load_tasks(['wikitext'])"
    result = subprocess.run([sys.executable, "-c", script], env=hub, capture_output=True, text=True)
    assert "DownloadError: wikitext could not be downloaded" in result.stderr


@pytest.mark.slow
def test_a_revision_is_pinned_and_cached_and_the_token_stays_out(cli, hub, tmp_path, common_folder, tiny_options):
    flags = ["org/tiny", "--revision", "v2", "--soc", "SM8550", "--mode", "kv", "--context", 64, "--json"]
    result = cli(
        *flags,
        "--calib",
        tiny_options["calib"],
        "--calib-tokens",
        64,
        "--no-verify",
        "--out",
        tmp_path / "out",
        env=hub,
    )
    assert result.returncode == 0, result.stderr
    manifest = json.loads(result.stdout)
    assert (manifest["model"]["location"], manifest["model"]["revision"]) == ("org/tiny", COMMIT)
    assert manifest["verification"] is None and manifest["quality"] is None
    for file in [*(tmp_path / "out").rglob("*.*"), *(common_folder / "cache/logs").iterdir()]:
        assert TOKEN.encode() not in file.read_bytes()
    offline = cli(*flags, "--dry-run", env=hub | {"HF_HUB_OFFLINE": "1"})
    assert json.loads(offline.stdout)["revision"] == COMMIT
