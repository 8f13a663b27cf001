"""A bundle with an evictor, from the command line to the phone."""

import json
import shutil

import pytest

import qexport
from qexport.bundle.describe import runner_command
from qexport.bundle.publishing import seal
from qexport.bundle.size_check import check_size
from qexport.errors import GateError
from qexport.events import Notice, ignore
from qexport.worker import talk
from qexport.worker.evaluation import open_session

from support.inprocess import run
from support.pipeline import drive, error

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("bundle")]
LONG = "the river stone carries light over seven quiet hills " * 4


@pytest.fixture(scope="module")
def evicting(bundle, cli, tmp_path_factory):
    out = tmp_path_factory.mktemp("sinks") / "bundle"
    result = cli("compile", bundle.path, "--soc", "SM8550", "--attention-sinks", "--out", out)
    assert result.returncode == 0, result.stderr
    return qexport.Bundle.open(out)


def test_the_bundle_knows_its_evictor_and_another_has_no_trace_of_one(evicting, bundle):
    manifest, readme = evicting.manifest, (evicting.path / "README.md").read_text()
    assert manifest.files.keys() - bundle.manifest.files.keys() == {"evictor.pte"}
    assert manifest.verification.evictor.calls == 2 and "evictor.pte matched" in manifest.verification.summary
    assert "--attention_sink_rope_path evictor.pte --seq_len 512" in runner_command(manifest) in readme
    assert "up to 511 tokens" in readme and "evictor.pte" not in manifest.tokenizer_files
    for name in ("manifest.json", "README.md"):
        assert not any(word in (bundle.path / name).read_text() for word in ('"sinks"', "evictor"))
    with pytest.raises(GateError, match=r"the tokenizer and evictor\.pte") as raised:
        check_size(manifest, 1)
    assert "evictor.pte" in raised.value.figures["files"]


def test_deploy_pushes_it_and_takes_a_prompt_longer_than_the_context(evicting, phone, capsys):
    result = run(capsys, "deploy", evicting.path, "--runner", phone.runner, "--qnn-libs", phone.sdk, "--prompt", LONG)
    assert result.code == 0, result.err
    assert phone.files["evictor.pte"].read_bytes() == (evicting.path / "evictor.pte").read_bytes()
    assert len(phone.files["prompt.bin"].read_bytes()) > 8 * 64


def test_a_release_has_it(evicting, tmp_path):
    qexport.publish([evicting.path], to=tmp_path / "release")
    files = json.loads((tmp_path / "release" / "index.json").read_text())["chips"]["SM8550"]["files"]
    assert {file["name"]: file["sha256"] for file in files}["evictor.pte"] == evicting.manifest.files[
        "evictor.pte"
    ].sha256


def test_generate_and_chat_go_on_past_the_context(evicting):
    decoding, events = talk.Decoding.checked(0, max_tokens=40, temperature=0, top_p=1), []
    answer = talk.generate(evicting, "sim", LONG, decoding, True, [], ignore)
    assert len(answer.prompt_ids) > 64 and answer.ids and answer.stop_reason != "context"
    short = decoding.model_copy(update={"max_tokens": 4})
    messages = talk.chat(evicting, "sim", talk.Conversation(messages=[]), [LONG, LONG], short, [], events.append)
    assert len(messages) == 4 and not [event for event in events if isinstance(event, Notice) and "turn" in str(event)]


def test_the_emulator_goes_on_as_the_simulation_does(evicting):
    emulated, simulated = (open_session(evicting, backend, evicts=True) for backend in ("emulator", "sim"))
    assert error(drive(emulated, 88, 10), drive(simulated, 88, 10)) < 0.02 and emulated.cached == 98 - 3 * 16


def test_verify_runs_it_and_refuses_a_file_that_is_no_evictor(evicting, tmp_path):
    assert evicting.verify().evictor == evicting.manifest.verification.evictor
    folder = shutil.copytree(evicting.path, tmp_path / "bundle")
    shutil.copyfile(folder / "model.pte", folder / "evictor.pte")
    seal(folder, evicting.manifest)
    with pytest.raises(GateError, match=r"evictor\.pte breaks the runner's contract"):
        qexport.Bundle.open(folder).verify()
