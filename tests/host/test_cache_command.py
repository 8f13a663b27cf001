import json
import os
import subprocess
import sys
import time

import pytest

from qexport.host.cache import Entry, digest
from qexport.host.isolation import new_log
from qexport.host.pruning import cache_contents, prune_cache

from support.inprocess import run

CHECKSUM_BYTES = 64


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("QEXPORT_CACHE", str(tmp_path / "[red] caché"))
    return tmp_path / "[red] caché"


def aged(path, days):
    os.utime(path, (time.time() - days * 86_400,) * 2)
    return path


def make_entry(stage, days, size=1000):
    entry = Entry(stage, digest(days))
    with entry.writing("data") as path:
        path.write_bytes(bytes(size))
    aged(entry.folder, days)
    return entry


def test_sizes_are_listed_by_stage(capsys, root):
    assert cache_contents().total.entries == 0
    assert not root.exists()
    make_entry("quantized", 1, 2_000_000)
    make_entry("quantized", 2, 1_000_000)
    new_log("export").write_text("12345")
    assert json.loads(run(capsys, "cache", "--json").out)["stages"] == {
        "quantized": {"entries": 2, "bytes": 3_000_000 + 2 * CHECKSUM_BYTES},
        "logs": {"entries": 1, "bytes": 5},
    }
    listing = run(capsys, "cache").out
    assert str(root) in listing
    assert ["quantized", "2", "3.0", "MB"] in [line.split() for line in listing.splitlines()]


def test_pruning_goes_by_last_use_and_leaves_other_files(capsys, root):
    old, used, recent = (make_entry("compiled", days) for days in (40, 50, 1))
    assert used.has("data")
    old_log, recent_log = aged(new_log("export"), 40), aged(new_log("export"), 1)
    (root / "logs/mine.log").write_text("keep")
    (root / "stages/compiled/mine").mkdir()

    result = run(capsys, "cache", "prune", "--older-than", 30, "--json")
    assert json.loads(result.out)["removed"] == {"entries": 2, "bytes": 1000 + CHECKSUM_BYTES}
    paths = old.folder, old_log, used.folder, recent.folder, recent_log
    assert [path.exists() for path in paths] == [False, False, True, True, True]
    assert "Removed 3 " in run(capsys, "cache", "prune").out
    assert (root / "logs/mine.log").exists() and (root / "stages/compiled/mine").exists()


def test_pruning_leaves_what_is_in_use():
    locked, looked_up, idle = (make_entry("quantized", days) for days in (1, 2, 3))
    log = new_log("export")
    waiting = [sys.executable, "-c", "import sys; sys.stdin.read()"]
    with log.open("ab") as output, subprocess.Popen(waiting, stdin=subprocess.PIPE, stdout=output):
        output.close()
        assert looked_up.has("data")
        with locked.lock:
            assert prune_cache().in_use.entries == 3
        assert [path.exists() for path in (locked.folder, looked_up.folder, log, idle.folder)] == [True] * 3 + [False]
    assert prune_cache().removed.entries == 3


def open_to_others(root):
    """The files that another user can reach and read."""
    files = (path for path in root.rglob("*") if path.is_file())
    return {
        file.relative_to(root).as_posix()
        for file in files
        if all(path.stat().st_mode & 0o044 for path in (file, *file.parents) if path.is_relative_to(root))
    }


def test_a_new_cache_is_its_owners_alone(root):
    make_entry("text", 1)
    assert root.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("users", [[], ["notes.txt"], ["logs/mine.log", "prompts/mine.txt", "stages/text/mine/a.txt"]])
def test_an_open_cache_is_closed_and_the_users_files_in_it_are_not(root, users):
    key = digest("old")
    for name in (*users, f"stages/text/{key}/result.json", f"prompts/{key}.bin", "logs/20260101-000000-export-a.log"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("words")
    for path in (root, *root.rglob("*")):
        path.chmod(0o755)
    new_log("export")
    make_entry("text", 1)
    assert open_to_others(root) == set(users)
