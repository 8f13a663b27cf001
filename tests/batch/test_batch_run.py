"""Batches that really export. Each worker costs seconds of imports, so the tests are few and share one local run."""

import json
import logging
import os
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import pytest

import qexport
from qexport.host.cache import cache_root
from qexport.host.pruning import prune_cache

from support.checkpoints import make_model, save_checkpoint
from support.processes import cache_with_templates, have_ended, heed_ctrl_c, wait_for

pytestmark = pytest.mark.xdist_group("batch")
FIRST, SECOND = (f"tiny-modèle-{soc}-16a4w_block-kv" for soc in ("SM8550", "SM8650"))
NAN, CUT = (f"{name}-SM8550-16a4w_block-kv" for name in ("nan", "cut"))
DEFAULTS = {"mode": "kv", "context": 64, "calib": "texts", "calib_tokens": 256, "eval_tokens": 64, "soc": "SM8550"}
MATRIX = {"model": "tiny [modèle]", "soc": ["SM8550", "SM8650"]}
QUANTIZED, COMPILED = "tiny-modèle-16a4w_block-quantized", "tiny-SM8750-16a4w_block-kv"
HALVES = {"command": "quantize", "model": MATRIX["model"]}, {"command": "compile", "model": "stored", "soc": "SM8750"}
WRITTEN = FIRST, SECOND, QUANTIZED, COMPILED

# `ray start` always runs an API server, which asks the clouds' metadata addresses and sends a report even with the
# dashboard and usage statistics off. Tasks do not need that server, so these nodes start without it.
RAY_NODE = """
import sys
from ray._private.node import Node
from ray._private.parameter import RayParams

class NodeWithoutApiServer(Node):
    def start_api_server(self, **options):
        pass

temporary, head = sys.argv[1:]
place = {"gcs_address": head} if head else {"no_monitor": True}
parameters = RayParams(
    node_ip_address="127.0.0.1", num_cpus=1, num_gpus=0, resources={"TPU": 0}, memory=4 * 10**9, temp_dir=temporary,
    object_store_memory=10**8, include_dashboard=False, include_log_monitor=False, dashboard_agent_listen_port=0,
    min_worker_port=0, max_worker_port=0, node_manager_port=0, **place,
)
print("address", NodeWithoutApiServer(parameters, head=not head).gcs_address, flush=True)
sys.stdin.read()
"""


def write_batch(folder, name, *jobs):
    file = folder / f"{name}.yaml"
    file.write_text(json.dumps({"defaults": DEFAULTS, "jobs": jobs}), encoding="utf-8")
    return file


def statuses(out):
    return {job["name"]: job["status"] for job in json.loads((out / "summary.json").read_bytes())["jobs"]}


def stamps(folder):
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in folder.glob("*/*")}


def contents(out):
    return {path.name for path in out.iterdir()} - {".batch.lock"}


def workers_of(process):
    found = []
    for child in psutil.Process(process.pid).children(recursive=True):
        with suppress(psutil.Error):
            found += [child] if "qexport.host.isolation" in " ".join(child.cmdline()) else []
    return found


@contextmanager
def started(*arguments):
    command = [sys.executable, "-m", "qexport", "batch", *map(str, arguments)]
    with subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, preexec_fn=heed_ctrl_c
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def stages_until(process, last):
    stages = []
    for line in process.stderr:
        stages.append(line.strip().partition(": ")[2])
        if stages[-1] == last:
            return stages
    raise AssertionError(f"{last} never came: {stages}")


@pytest.fixture(scope="module")
def project(tmp_path_factory, checkpoint, tiny_options):
    folder = tmp_path_factory.mktemp("batch") / "my [bold] projèt"
    shutil.copytree(checkpoint, folder / checkpoint.name)
    (folder / "texts").mkdir()
    shutil.copy(tiny_options["calib"], folder / "texts")
    shutil.copytree(Path(__file__).parents[1] / "fixtures/bundle-format-1", folder / "stored")
    model = make_model()
    model.model.layers[1].mlp.up_proj.weight.data[3, 5] = float("nan")
    save_checkpoint(folder / "nan", model)
    os.truncate(shutil.copytree(checkpoint, folder / "cut") / "model.safetensors", 5000)
    return folder


@pytest.fixture(scope="module")
def local_run(project, cli):
    file = write_batch(project, "all", {"model": ["nan", "cut"]}, MATRIX, *HALVES)
    return cli("batch", file, "--out", project / "local", "--no-verify", "--jobs", 2, "--json")


@pytest.mark.slow
def test_a_matrix_quantizes_once_and_broken_checkpoints_fail_alone(project, local_run):
    out = project / "local"
    assert local_run.returncode == 1, local_run.stderr
    assert statuses(out) == {NAN: "failed", CUT: "failed"} | dict.fromkeys(WRITTEN, "exported")
    assert contents(out) == {*WRITTEN, "summary.json"}
    assert f"{NAN}: The tensor model.layers.1.mlp.up_proj.weight holds NaN" in local_run.stderr
    assert f"{FIRST}: Quantize\n" in local_run.stderr
    assert all(f"{name}: Quantize (cached)\n" in local_run.stderr for name in (SECOND, QUANTIZED))
    weights = {name: qexport.Quantized.open(out / name).manifest.files["quantized.safetensors"] for name in WRITTEN}
    assert weights[QUANTIZED] == weights[FIRST] and not (out / QUANTIZED / "model.pte").exists()
    assert qexport.Bundle.open(out / COMPILED).manifest.settings.soc == "SM8750"

    summary = json.loads(local_run.stdout)
    assert summary == json.loads((out / "summary.json").read_bytes())
    nan, cut, _, second, *_ = summary["jobs"]
    assert NAN in summary["error"]["message"] and nan["error_kind"] == "input"
    assert "NaN" in (cache_root() / nan["log"]).read_text()
    assert "model.safetensors is truncated" in cut["error"] and f"{project}/cut/model.safetensors" in local_run.stderr
    assert second["size_bytes"] == (out / SECOND / "model.pte").stat().st_size
    assert second["settings"]["soc"] == qexport.Bundle.open(out / second["bundle"]).manifest.settings.soc == "SM8650"


@pytest.mark.slow
def test_a_rerun_redoes_only_what_changed(project, local_run, tmp_path, capfd):
    out = shutil.copytree(project / "local", tmp_path / "out")
    before, surroundings = stamps(out), (dict(os.environ), list(logging.root.handlers))
    summary = qexport.export_batch(write_batch(project, "same", MATRIX, *HALVES), out, verify=False)
    assert [job.status for job in summary.jobs] == ["up_to_date"] * 4
    assert stamps(out) == before

    text = shutil.copy(project / "texts/prose.txt", project / "edited.txt")
    text.write_text("A" + text.read_text(encoding="utf-8")[1:], encoding="utf-8")
    changed = write_batch(
        project, "changed", MATRIX | {"soc": "SM8550"}, MATRIX | {"soc": "SM8650", "calib": text.name}
    )
    summary = qexport.export_batch(changed, out, verify=False)
    assert [job.status for job in summary.jobs] == ["up_to_date", "exported"]
    assert {path.parent.name for path, stamp in stamps(out).items() if before[path] != stamp} == {SECOND}
    assert "Quantize" in qexport.Bundle.open(out / SECOND).manifest.seconds
    assert (dict(os.environ), logging.root.handlers) == surroundings
    assert capfd.readouterr() == ("", "")


def test_a_folder_that_is_no_bundle_is_left_alone(project, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/notes.txt").write_text("keep")
    summary = qexport.export_batch(write_batch(project, "mine", {"model": "nan", "out": "mine"}), tmp_path)
    assert "is not a bundle" in summary.failed[0].error
    assert (tmp_path / "mine/notes.txt").read_text() == "keep"


def both_workers(batch):
    assert batch.poll() is None, batch.stderr.read()
    workers = workers_of(batch)
    return workers if len(workers) == 2 else None


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_every_job(project, tmp_path, number):
    file = write_batch(project, "two", {"model": ["nan", "tiny [modèle]"]})
    with started(file, "--out", tmp_path, "--jobs", 2) as batch:
        workers = wait_for(lambda: both_workers(batch))
        with pytest.raises(qexport.InputError, match="Another batch is writing"):
            qexport.export_batch(file, tmp_path)
        batch.send_signal(number)
        assert batch.wait(60) == 128 + number
        assert "Traceback" not in batch.stderr.read()
    assert have_ended(workers)
    assert contents(tmp_path) == {"summary.json"}
    assert set(statuses(tmp_path).values()) == {"unfinished"}


@pytest.mark.slow
def test_a_batch_killed_in_each_stage_goes_on_from_there(project, local_run, common_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("QEXPORT_CACHE", cache_with_templates(tmp_path / "cache", common_folder))
    out = tmp_path / "out"
    arguments = write_batch(project, "one", MATRIX | {"soc": "SM8550"}), "--out", out
    quantize, compile_, verify = "Quantize", "Compile for SM8550", "Verify on the emulator"
    # The last two run side by side, so the third kill waits for the file itself.
    kills = [(quantize, quantize, None), (compile_, quantize, None), (verify, f"{quantize} (cached)", "compiled")]
    for stage, quantizing, finished in kills:
        with started(*arguments) as batch:
            seen = stages_until(batch, stage)
            if finished:
                wait_for(lambda kind=finished: list(tmp_path.glob(f"cache/stages/{kind}/*/result.json")))
            workers = workers_of(batch)
        wait_for(lambda workers=workers: have_ended(workers))
        assert quantizing in seen
        assert contents(out) == {"summary.json"}

    with started(*arguments) as batch:
        seen = stages_until(batch, verify)
        prune_cache()  # it must leave what this export has looked up, and has yet to copy
        assert batch.wait(300) == 0, batch.stderr.read()
    assert {f"{quantize} (cached)", f"{compile_} (cached)"} <= set(seen)
    bundle = qexport.Bundle.open(out / FIRST)
    assert json.loads((out / "summary.json").read_bytes())["jobs"][0]["quality"]["kl"] == bundle.manifest.quality.kl
    cold = qexport.Bundle.open(project / "local" / FIRST)
    assert bundle.manifest.files["quantized.safetensors"] == cold.manifest.files["quantized.safetensors"]


@contextmanager
def ray_node(temporary, cache, head=""):
    command = [sys.executable, "-c", RAY_NODE, temporary, head]
    environment = os.environ | {"QEXPORT_CACHE": cache}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment) as node:
        try:
            yield node, next(line.split()[1] for line in node.stdout if line.startswith("address "))
        finally:
            for process in psutil.Process(node.pid).children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    process.kill()


@pytest.mark.slow
def test_ray_gives_the_bundles_of_a_local_run(project, local_run, common_folder, tmp_path, monkeypatch):
    pytest.importorskip("ray")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # loopback, and no search for the host's address
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    monkeypatch.setenv("RAY_AUTH_TOKEN", os.urandom(16).hex())
    out = tmp_path / "out"
    file = write_batch(project, "ray", MATRIX, {"model": "nan"}, *HALVES)
    caches = [cache_with_templates(tmp_path / name, common_folder) for name in ("head", "second")]
    with ExitStack() as stack:
        temporary = stack.enter_context(TemporaryDirectory())  # short, since it holds sockets
        head, address = stack.enter_context(ray_node(temporary, caches[0]))
        second, _ = stack.enter_context(ray_node(temporary, caches[1], address))
        assert address.startswith("127.0.0.1:")
        batch = stack.enter_context(started(file, "--out", out, "--no-verify", "--ray", address))

        stages_until(batch, "Quantize on Ray")
        for name in (MATRIX["model"], "texts/prose.txt", "stored"):  # as on a node that does not share the disk
            stack.callback((project / name).rename(tmp_path / Path(name).name).rename, project / name)
        stages_until(batch, "Export on Ray")
        worker, *_ = wait_for(lambda: workers_of(second) + workers_of(head))
        worker.parent().kill()
        assert batch.wait(400) == 1, batch.stderr.read()
        assert f"{NAN}: The tensor model.layers.1.mlp.up_proj.weight holds NaN" in batch.stderr.read()

    assert statuses(out) == {NAN: "failed"} | dict.fromkeys(WRITTEN, "exported")
    assert json.loads((out / "summary.json").read_bytes())["jobs"][2]["error_kind"] == "input"
    assert contents(out) == {*WRITTEN, "summary.json"}
    for sent in ("model.safetensors", "texts/prose.txt"):
        assert all(list(Path(cache).glob(f"stages/input/*/{sent}")) for cache in caches)
    for name in WRITTEN:
        remote, local = (qexport.Quantized.open(folder / name).manifest for folder in (out, project / "local"))
        assert "Quantize" not in remote.seconds
        varying = {
            "seconds": True,
            "batch": True,
            "checksum": True,
            "compilation": {"compiler_seconds"},
            "files": {"model.pte": {"sha256"}},
        }
        assert remote.model_dump(exclude=varying) == local.model_dump(exclude=varying)
