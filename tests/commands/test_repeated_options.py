import json

import pytest
import typer

from qexport.commands.app import COMMANDS, app

from support.inprocess import run


@pytest.mark.parametrize("name", COMMANDS)
def test_no_option_takes_the_last_of_two_values(capsys, name):
    command = typer.main.get_command(app).commands[name]
    for option in (item for item in command.params if item.opts[0].startswith("--")):
        flag = option.opts[0]
        if option.secondary_opts:
            result = run(capsys, name, flag, option.secondary_opts[0])
            assert result.code == 2 and f"{flag} and {option.secondary_opts[0]} contradict" in result.words
        elif not option.is_flag and not option.multiple:
            result = run(capsys, name, flag, "1", f"{flag}=2")
            given = "twice" if flag == "--system" else "as '1' and as '2'"
            assert result.code == 2 and f"{flag} is given {given}" in result.words


def test_two_modes_are_sent_to_a_batch(capsys, checkpoint):
    result = run(capsys, checkpoint, "--soc", "SM8450", "--mode", "kv", "--mode", "hybrid", "--dry-run")
    assert (result.code, result.out) == (2, "") and "qexport batch" in result.words


def test_the_same_value_twice_and_a_value_that_looks_like_a_flag_pass(capsys, checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = run(capsys, checkpoint, *["--soc", "SM8450", "--dry-run", "--json"] * 2, "--out", "--soc")
    plan = json.loads(result.out)
    assert (result.code, plan["soc"], plan["out"]) == (0, "SM8450", "--soc")
