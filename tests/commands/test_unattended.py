"""What scripts and logs get: one JSON document, plain text, the time left, and a quiet end on a signal."""

import json
import signal
import subprocess
import sys

import pytest

import qexport
from qexport.commands import output, progress

from support.inprocess import run
from support.processes import heed_ctrl_c

# Sends the signal while the first slow library is being imported.
SIGNAL_DURING_IMPORTS = """
import os, runpy, sys
number = [int(sys.argv.pop(1))]
def send(event, arguments):
    if event == "import" and arguments[0] in ("pydantic", "typer", "rich", "yaml") and number:
        os.kill(os.getpid(), number.pop())
sys.addaudithook(send)
runpy.run_module("qexport", run_name="__main__")
"""
HOSTILE = "a\x1b]0;title\x07\x1b[2J\x9b\rb"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_during_start_up_ends_quietly(number):
    command = [sys.executable, "-c", SIGNAL_DURING_IMPORTS, str(number.value), "socs", "--json"]
    result = subprocess.run(command, capture_output=True, text=True, preexec_fn=heed_ctrl_c)
    assert (result.returncode, result.stderr) == (128 + number, "")
    assert json.loads(result.stdout)["error"]["kind"] == "interrupted"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("model --soc SM1", "'SM1' is unknown"),
        ("model --soc SM8550 --contxt 5", "No such option: --contxt"),
        ("model --soc SM8550 --context many", "'--context'"),
        ("export", "qexport export --help"),
        ("batch absent.yaml", "absent.yaml"),
        ("batch \udcff.yaml --out out", ".yaml"),
        ("batch absent.yaml --out \udcff", "UTF-8"),
        ("verify absent", "not a bundle"),
    ],
)
def test_bad_input_and_bad_usage_are_one_json_document(capsys, arguments, words):
    result = run(capsys, *arguments.split(), "--json")
    error = json.loads(result.out)["error"]
    assert (result.code, error["kind"], error["log"]) == (2, "input", None)
    assert words in error["message"] and words in result.err


@pytest.mark.parametrize(
    ("error", "code", "expected"),
    [
        (qexport.GateError("far off", figures={"kl": float("nan")}), 3, {"kind": "gate", "figures": {"kl": "NaN"}}),
        (OSError("far off"), 1, {"kind": "failure"}),
        (ZeroDivisionError("far off"), 1, {"kind": "failure"}),
    ],
)
def test_any_failure_is_one_json_document(capsys, monkeypatch, error, code, expected):
    def fail():
        raise error

    monkeypatch.setattr("qexport.commands.cache_upkeep.cache_contents", fail)
    result = run(capsys, "cache", "--json")
    assert (result.code, json.loads(result.out)) == (code, {"error": {"message": "far off", "log": None} | expected})
    assert ("Traceback" in result.err) == isinstance(error, ZeroDivisionError)


def test_without_arguments_the_help_is_shown(capsys):
    assert "Commands:" in run(capsys).words


def test_no_control_character_reaches_the_terminal(capsys, checkpoint, tmp_path):
    (tmp_path / HOSTILE).symlink_to(checkpoint)
    jobs = {"named": {"out": HOSTILE}, "unread": {"calib": f"{HOSTILE}.txt"}, "fine": {}}
    for name, job in jobs.items():
        (tmp_path / name).write_text(json.dumps({"jobs": [{"model": str(checkpoint), "soc": "SM8550"} | job]}))
    for code, *arguments in [
        (2, "batch", tmp_path / "named", "--dry-run"),
        (2, "batch", tmp_path / "unread", "--dry-run"),
        (0, "batch", tmp_path / "fine", "--dry-run", "--out", tmp_path / f"{HOSTILE}2"),
        (0, checkpoint, "--soc", "SM8550", "--dry-run", "--out", tmp_path / f"{HOSTILE}2"),
        (2, tmp_path / f"{HOSTILE}2", "--soc", "SM8550", "--debug"),
        (2, "socs", HOSTILE),
    ]:
        result = run(capsys, *arguments)
        assert not set(result.out + result.err) & set("\x1b\x07\x9b\r"), arguments
        assert result.code == code and "\\x1b" in result.words, arguments


@pytest.mark.parametrize("flag", ["--out", "--recipe"])
def test_the_home_of_an_unknown_user_is_bad_input(capsys, checkpoint, tmp_path, monkeypatch, flag):
    monkeypatch.chdir(tmp_path)
    for arguments in [
        (checkpoint, "--soc", "SM8550", "--dry-run", flag, "~no-such-user/x"),
        ("batch", "~no-such-user/x"),
        ("batch", "jobs.yaml", "--out", "~no-such-user/x"),
    ]:
        result = run(capsys, *arguments)
        assert result.code == 2 and "~no-such-user/x" in result.err
    monkeypatch.setenv("QEXPORT_CACHE", "~no-such-user/x")
    assert run(capsys, "cache").code == 0 and not list(tmp_path.iterdir())


def test_a_log_shows_the_time_left_at_the_latest_pace(capsys, monkeypatch):
    now = 0
    monkeypatch.setattr(progress, "monotonic", lambda: now)
    with output.showing_progress() as listener:
        listener(qexport.Progress("Quantize"))
        for done in range(41):
            now = 20 * max(done - 20, 0)  # twenty layers from the cache, and then 20 s for each
            listener(qexport.Progress("Quantize", done, 40))
    lines = [line.strip() for line in capsys.readouterr().err.splitlines() if line]
    assert len(lines) == 10
    assert (lines[4], lines[8]) == ("Quantize  30/40, about 3.5 min left", "Quantize  38/40, about 40 s left")
