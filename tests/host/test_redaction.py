import json
from functools import partial
from pathlib import Path

import pytest

import qexport
from qexport.bundle.local_paths import without_paths
from qexport.events import ignore
from qexport.host.cache import cache_root
from qexport.host.isolation import new_log, run_in_worker
from qexport.host.redaction import without_folders

from support import workers
from support.inprocess import run


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "Ann's projèt, v2" / "[a] b").mkdir(parents=True)
    return tmp_path / "Ann's projèt, v2" / "[a] b"


@pytest.fixture
def importable_support(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=":")


@pytest.mark.parametrize(
    "text",
    [
        "{}my model is odd, unlike owner/name",
        "Cannot read '{}data.jsonl' or {}b.txt: no such file.",
        '  File "{}x.py", line 3',
        "path={}x,({}y) \x1b[1m{}z file://{}w",
    ],
)
def test_a_path_keeps_its_last_name(folder, text):
    for folders in (f"{folder}/", "/gone/../away//"):
        assert without_folders(text.replace("{}", folders)) == text.replace("{}", "")


@pytest.mark.parametrize(
    "text", ["</s> and </a/b>", "see https://a.b/c/d.", "hf:owner/name/x", "5 tokens/s / 2", "/no_think or/and /", ""]
)
def test_what_is_no_path_stays(text):
    assert without_folders(text) == text


def test_code_and_cache_files_can_still_be_found():
    text = f"{qexport.__file__} {pytest.__file__} {cache_root()}/stages/advice/1/better.yaml"
    assert without_folders(text) == "qexport/__init__.py site-packages/pytest/__init__.py stages/advice/1/better.yaml"


def test_a_config_loses_its_paths_and_keeps_its_tokens():
    kept = {"eos_token": "/end/", "pattern": r"[\n/]*|a/b", "vocab_file": None, "id2label": {0: "a"}}
    paths = {"merges_file": "run/merges.txt", "origin": "/home/a/b", "parents": ["../a"], "base": r"C:\Users\a"}
    assert without_paths(kept | paths | {"text": {"_name_or_path": "a/b", "n": 1}}) == kept | {"text": {"n": 1}}


@pytest.mark.usefixtures("importable_support")
def test_a_log_holds_neither_folders_nor_the_text_that_a_parser_refused(folder):
    (file := folder / "data.json").write_text('{"text": "my secret"}')
    with pytest.raises(qexport.InputError) as raised:
        run_in_worker(partial(workers.refuse, file), ignore, new_log("test"))
    log = raised.value.log.read_text()
    assert str(file) in str(raised.value)
    assert all(words in log for words in ("cannot open data.json", "ValueError", "InputError: data.json has no"))
    assert not any(words in log for words in ("secret", "projèt", '"/'))


@pytest.mark.usefixtures("importable_support")
def test_a_worker_gets_the_reply_to_a_request():
    replies = iter(["one", "unheard", "two"])
    assert run_in_worker(workers.ask_twice, lambda message: next(replies), None) == ["one", None, "two"]


def test_an_error_has_its_folders_on_stderr_only(capsys, folder):
    result = run(capsys, "batch", folder / "absent.yaml", "--json")
    assert "absent.yaml" in json.loads(result.out)["error"]["message"] and "Ann" not in result.out
    assert str(folder) in result.err
