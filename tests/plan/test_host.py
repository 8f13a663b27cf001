"""What a plan asks of the host: memory, cores and time."""

import re
import shlex
import shutil

import pytest

from qexport import InputError, plan_export
from qexport.api import run_plan
from qexport.host import cores, memory
from qexport.host.cache import Entry
from qexport.plan.host_needs import check_host, host_warnings

DEEP = {"hidden_size": 2048, "intermediate_size": 2048, "num_hidden_layers": 80}
WIDE = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "max_position_embeddings": 32_768}


def test_the_least_memory_follows_a_shard_and_not_the_model(configured):
    shallow, deep = (
        plan_export(configured(**WIDE | {"num_hidden_layers": depth}), "SM8550", shards=depth // 8, recipe="16a8w")
        for depth in (32, 96)
    )
    assert deep.estimates.file_bytes > deep.estimates.least_memory_bytes
    assert deep.estimates.least_memory_bytes < 1.3 * shallow.estimates.least_memory_bytes


def test_a_disk_that_is_too_small_is_refused_unless_the_cache_may_hold_the_rest(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("QEXPORT_CACHE", str(tmp_path))
    plan, free = plan_export(checkpoint, "SM8550"), shutil.disk_usage(tmp_path).free
    plan = plan.model_copy(update={"estimates": plan.estimates.model_copy(update={"disk_bytes": free + 10**10})})
    with pytest.raises(InputError, match=r"GB of disk, and .* are free\. Run `qexport cache prune`"):
        run_plan(plan, listener=pytest.fail)
    with (Entry("quantized", "0" * 32).create() / "sparse").open("wb") as file:
        file.truncate(2 * 10**10)
    check_host(plan)
    assert "GB of disk" in host_warnings(plan)[-1]


def test_a_host_that_is_short_just_now_gets_warnings(checkpoint, monkeypatch):
    monkeypatch.setenv("QEXPORT_MEMORY", "1000000GB")
    plan = plan_export(checkpoint, "SM8550")
    huge = plan.estimates.model_copy(update={"least_memory_bytes": 10**14, "disk_bytes": 10**18})
    short_memory, short_disk = host_warnings(plan.model_copy(update={"estimates": huge}))
    assert "GB of memory" in short_memory and "GB of disk" in short_disk


@pytest.mark.parametrize(
    ("shape", "options", "limit", "expected"),
    [
        (WIDE, {"soc": "SM8550", "shards": 1}, "6GB", "--shards"),
        (WIDE, {"soc": "SM8550", "context": 32_768}, "5GB", "--context 1024"),
        (DEEP, {"soc": "SM8450", "shards": 1}, "5GB", "--shards"),
    ],
)
def test_an_export_that_cannot_fit_is_refused_with_flags_that_do(
    configured, monkeypatch, shape, options, limit, expected
):
    monkeypatch.setenv("QEXPORT_MEMORY", limit)
    plan = plan_export(configured(**shape), **options)
    with pytest.raises(InputError, match=f"this host allows {limit[0]}.0 GB. It would fit with .*{expected}") as caught:
        run_plan(plan, listener=pytest.fail)
    assert host_warnings(plan)[0] == str(caught.value)

    words = shlex.split(
        re.search(r"fit with (.*)\. To try", str(caught.value))[1].replace("--no-verify", "--verify no")
    )
    advised = {flag[2:].replace("-", "_"): value for flag, value in zip(words[::2], words[1::2], strict=True)}
    assert not any("allows" in warning for warning in host_warnings(plan_export(plan.model, **options | advised)))


def test_where_nothing_fits_no_flag_is_promised(configured, monkeypatch):
    monkeypatch.setenv("QEXPORT_MEMORY", "1GB")
    assert "No flag makes it fit" in host_warnings(plan_export(configured(**WIDE), "SM8550"))[0]


def test_a_containers_limits_are_read(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "LIMIT_FILES", [tmp_path / "memory.max"])
    (tmp_path / "memory.max").write_text("max\n")
    assert memory.total_memory() > 10**9
    (tmp_path / "memory.max").write_text("1000000000\n")
    assert (memory.total_memory(), memory.allowed_memory()) == (10**9, 8 * 10**8)

    monkeypatch.setattr(memory, "OWN_GROUPS", tmp_path / "cgroup")
    (tmp_path / "cgroup").write_text("3:cpu:/other\n0::/jobs/mine\n")
    for group, limit in (("jobs", 5 * 10**8), ("jobs/mine", "max"), ("other", 1)):
        (tmp_path / group).mkdir()
        (tmp_path / group / "memory.max").write_text(f"{limit}\n")
    assert memory.total_memory() == 5 * 10**8


def test_cores_are_those_that_the_process_may_use_or_was_told_to(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    with cores.on_one_core():
        assert cores.cores() == 1
    for chosen, expected in [("3", 3), ("64", 16)]:
        monkeypatch.setenv("OMP_NUM_THREADS", chosen)
        assert cores.cores() == expected


def test_a_limit_that_is_no_size_is_named(checkpoint, monkeypatch):
    monkeypatch.setenv("QEXPORT_MEMORY", "1,5GB")
    with pytest.raises(InputError, match="QEXPORT_MEMORY is '1,5GB'"):
        plan_export(checkpoint, "SM8550")


def test_the_predicted_time_follows_the_work_and_the_cores(configured, monkeypatch):
    monkeypatch.setenv("QEXPORT_MEMORY", "100GB")
    folder = configured(**WIDE)

    def seconds(count=2, **options):
        monkeypatch.setenv("OMP_NUM_THREADS", str(count))
        return plan_export(folder, "SM8550", **options).estimates.seconds

    assert seconds(8) < seconds() < seconds(1)
    assert seconds(verify=False) < seconds() < seconds(calib_tokens=65_536)
