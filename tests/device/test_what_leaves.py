"""Which files go to a device, and what stays out of the log of a failed run."""

from pathlib import Path

import pytest

from qexport.bundle.describe import runner_files
from qexport.bundle.manifest import FileRecord, read_manifest
from qexport.bundle.size_check import check_size, tokenizer_bytes
from qexport.device import deploy
from qexport.device.prompt import without_prompt
from qexport.errors import GateError, QexportError

FIXTURES = Path(__file__).parents[1] / "fixtures/bundles-0.2.0"
GENERIC = FIXTURES / "lfm2-SM8450-generic"
ROOT = ["tokenizer.json", "tokenizer_config.json"]
OWN = [f"runner/{name}" for name in ROOT]


@pytest.mark.parametrize(
    ("path", "read"), [(".", ROOT), ("runner", OWN), (OWN[0], OWN[:1]), ("tokenizer.model", ["tokenizer.model"])]
)
def test_only_the_tokenizer_that_the_device_reads_is_sent_and_counted(path, read, tmp_path):
    manifest = read_manifest(GENERIC)
    names = ["model.pte", *ROOT, *OWN, "tokenizer.model", "chat_template.jinja", "hello.txt", "for_apps.json"]
    (tmp_path / "runner").mkdir()
    for name in names:
        (tmp_path / name).write_bytes(bytes(100))
    app = manifest.runner.android.model_copy(update={"tokenizer": "for_apps.json"})
    setup = manifest.runner.model_copy(update={"tokenizer_path": path, "android": app})
    files = dict.fromkeys(names, FileRecord(bytes=100, sha256=""))
    manifest = manifest.model_copy(update={"runner": setup, "files": files})
    assert runner_files(manifest) == ["model.pte", *read, "hello.txt"]
    total = 100 * (len(read) + 3)
    assert tokenizer_bytes(setup, tmp_path) == total - 100
    check_size(manifest, total)
    with pytest.raises(GateError, match=f"take {total} bytes"):
        check_size(manifest, total - 1)


@pytest.mark.parametrize(
    ("prompt", "log", "kept"),
    [
        ("my PIN is 4711, keep it", "E encode: my PIN is 4711, k\nE load", "E encode: [left out]\nE load"),
        ("Dear Ann,\nI quit my job today", "E Dear Ann,\nE I quit my job today!", "E [left out]\nE [left out]!"),
        ("a", "load a failed", "load [left out] failed"),
        ("Zoe\u0308", "for Zoë", "for [left out]"),
        ("你好", "你好世界", "[left out]世界"),
    ],
)
def test_a_prompt_is_taken_out_of_a_log(prompt, log, kept):
    assert without_prompt(log, prompt) == kept


def test_the_log_of_a_failed_run_has_no_prompt_answer_or_folder(phone):
    phone.set_chip("SM8450", "QTI")
    for library in list(phone.sdk.rglob("*V73*.so")):
        library.with_name(library.name.replace("73", "69")).write_bytes(library.read_bytes())
    (phone.sdk / "lib/hexagon-v73").rename(phone.sdk / "lib/hexagon-v69")
    phone.runner.write_text(
        "#!/bin/sh\necho at /home/someone/work/main.cpp; cat prompt.txt; echo the secret; exit 139\n"
    )
    phone.set_command("logcat", "echo 'E ExecuTorch: cannot go on after my rash'")
    with pytest.raises(QexportError, match="no answer") as failure:
        deploy(GENERIC, runner=phone.runner, qnn_libs=phone.sdk, prompt="my rash")
    log = failure.value.log.read_text(encoding="utf-8")
    assert "at main.cpp" in log and "cannot go on after" in log
    assert not [private for private in ("rash", "secret", "someone/") if private in f"{log}{failure.value}"]
