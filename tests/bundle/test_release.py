"""`publish` to a folder, and what it refuses wherever it publishes."""

import json
import shutil
import signal
import subprocess
import sys
import threading

import pytest

import qexport
from qexport import InputError, Notice, Progress, QexportError
from qexport.bundle.manifest import read_manifest
from qexport.bundle.publishing import seal
from qexport.quant_recipes.socs import all_socs
from qexport.runners.records import AndroidSetup

from support.inprocess import run
from support.releases import CHIPS, FIXTURES, contents, downloaded, needed_of, sealed_bundle, sealed_bundles, serves


@pytest.fixture
def out(tmp_path):
    return sealed_bundles(tmp_path / "out")


@pytest.fixture
def target(tmp_path):
    return tmp_path / "site/release"


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_three_chips_give_what_an_app_needs_and_shared_files_once(capsys, out, target):
    result = run(capsys, "publish", out, "--to", target, "--json")
    report, release = json.loads(result.out), contents(target)
    assert result.code == 0 and serves(release, out)
    stored = [content for path, content in release.items() if path.startswith("files/")]
    assert sorted(stored) == sorted({content for soc in CHIPS for content in needed_of(out / soc).values()})
    assert (report["published"], report["kept"], report["warnings"]) == (CHIPS, [], [])
    assert report["bytes"] == report["new_bytes"] == sum(map(len, stored))
    assert sum(map(len, release.values())) < 0.65 * sum(map(len, contents(out).values()))
    assert str(out.parent).encode() not in release["index.json"]

    again = run(capsys, "publish", *(out / soc for soc in CHIPS), out, "--to", target)
    assert again.code == 0 and "0.0 MB of it is new" in again.words and contents(target) == release


def test_a_chip_is_found_by_each_name_that_it_reports(out, target):
    qexport.publish(out, target)
    release = contents(target)
    names = {"SM8550P": "SM8550", "SM8550-AB": "SM8550", "SM8650P": "SM8650", "SM8650-AC": "SM8650"}
    names |= {"SM8750-AC": "SM8750", "SM8750-3-AB": "SM8750", "CQ8750S": "SM8750", "Snapdragon 8 Elite": "SM8750"}
    for reported, soc in names.items():
        assert downloaded(release, reported) == needed_of(out / soc)
    for other in all_socs().keys() - set(CHIPS):
        with pytest.raises(KeyError):
            downloaded(release, other)


def test_the_device_gets_its_own_forms_of_the_tokenizer(tmp_path, target):
    bundle = sealed_bundle(tmp_path / "bundle", "SM8550")
    (bundle / "runner").mkdir()
    for name in ("runner/tokenizer.json", "tokenizer_android.json", "templates.json"):
        (bundle / name).write_text("{}")
    texts = {"opening": "", "closing": "", "between": ""}
    android = AndroidSetup(tokenizer="tokenizer_android.json", stop_tokens=[], stop_texts=[], renamed={}, **texts)
    manifest = read_manifest(bundle)
    runner = manifest.runner.model_copy(update={"tokenizer_path": "runner", "android": android})
    seal(bundle, manifest.model_copy(update={"runner": runner}))
    qexport.publish(bundle, target)
    names = {"model.pte", "runner/tokenizer.json", "tokenizer_android.json", "app/qexport.json", "app/Conversation.kt"}
    assert downloaded(contents(target), "SM8550").keys() == names
    assert len(contents(target / "files")) == len(names) - 1


def test_a_later_release_keeps_the_old_files_the_other_chips_and_what_is_not_qexports(tmp_path, out, target):
    own = {"manifest.json": b'{"name": "A web site"}', "files/logo.png": b"logo"}
    (target / "files").mkdir(parents=True)
    for name, content in own.items():
        (target / name).write_bytes(content)
    qexport.publish(out, target)
    edit_json(target / "index.json", oldest_app=7)
    before, newer = contents(target), sealed_bundle(tmp_path / "newer", "SM8650", weights="second")

    result = qexport.publish(newer, target)
    release = contents(target)
    assert (result.published, result.kept) == (["SM8650"], ["SM8550", "SM8750"])
    assert result.new_bytes == (newer / "model.pte").stat().st_size
    assert len(result.warnings) == 1 and "earlier model or prompt for SM8550, SM8750" in result.warnings[0]
    assert downloaded(release, "SM8650P") == needed_of(newer)
    assert downloaded(release, "SM8550") == needed_of(out / "SM8550")
    assert serves(release, out, index=before["index.json"])
    assert own.items() <= release.items() and json.loads(release["index.json"])["oldest_app"] == 7

    assert not qexport.publish(out / "SM8650", target).warnings and serves(contents(target), out)


def test_a_damaged_file_of_the_release_is_mended(out, target):
    qexport.publish(out, target)
    for file in (target / "files").iterdir():
        file.write_bytes(bytes(file.stat().st_size))
    qexport.publish(out, target)
    assert serves(contents(target), out)


KILLED_AT_A_RENAME = """
import os, signal, sys
import qexport

def kill_at(step):
    steps = iter(range(step, -1, -1))
    sys.addaudithook(lambda event, _: event == "os.rename" and not next(steps) and os.kill(os.getpid(), signal.SIGKILL))

publish = qexport.publish
for line in sys.stdin:
    if not os.fork():
        kill_at(int(line))
        publish(*sys.argv[1:])
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


def test_a_kill_at_any_step_leaves_the_earlier_release_whole(tmp_path, out, target):
    qexport.publish(out, target)
    before, newer = contents(target), sealed_bundles(tmp_path / "newer", weights="second", system="Be kind.")
    command = [sys.executable, "-c", KILLED_AT_A_RENAME, newer, target]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        # Four files are new. The first run places none of them, each later one places one, and the index is next.
        for step in (0, 1, 1, 1, 1):
            print(step, file=process.stdin, flush=True)
            assert int(process.stdout.readline()) == -signal.SIGKILL
            assert before.items() <= contents(target).items() and serves(contents(target), out)
    assert qexport.publish(newer, target).new_bytes == 0
    assert serves(contents(target), newer) and not [path for path in contents(target) if "partial" in path]


def test_a_second_publisher_waits_and_keeps_the_firsts_chip(out, target):
    waits = threading.Event()
    listen = {"listener": lambda event: isinstance(event, Notice) and waits.set()}
    second = threading.Thread(target=qexport.publish, args=([out / "SM8650", out / "SM8750"], target), kwargs=listen)

    def start_second(event):
        if isinstance(event, Progress) and event.stage.startswith("Publish") and event.done == 1:
            second.start()
            assert waits.wait(30)

    qexport.publish(out / "SM8550", target, listener=start_second)
    second.join()
    assert serves(contents(target), out)


def test_a_bundle_that_changes_after_its_check_is_not_published(out, target):
    def change(event):
        if event == Progress("Check the bundles", finished=True):
            (out / "SM8750/model.pte").write_bytes(b"another")

    with pytest.raises(QexportError, match="changed while it was published"):
        qexport.publish(out, target, listener=change)
    assert "index.json" not in contents(target) and b"another" not in contents(target).values()


def test_a_folder_of_bundles_may_hold_other_things(tmp_path, out):
    sealed_bundle(out / ".SM8550.partial-1-ab", "SM8550", weights="unfinished")
    quantized(sealed_bundle(out / "quantized", "SM8550"))
    (out / "SM8850").mkdir()
    events = []
    assert qexport.publish(out, out, listener=events.append).published == CHIPS and serves(contents(out), out)
    assert [event.text for event in events if isinstance(event, Notice)] == [
        f"{out / name} is not a bundle, and is left out." for name in ("SM8850", "quantized")
    ]


@pytest.mark.parametrize("name", ["bundle-format-1", "bundles-0.2.0/lfm2-SM8450-generic"])
def test_verified_bundles_of_earlier_releases_are_published(name, target):
    result = qexport.publish(FIXTURES / name, target)
    stored = downloaded(contents(target), result.published[0])
    assert stored["model.pte"] == (FIXTURES / name / "model.pte").read_bytes()
    assert any("stock module cannot run" in text for text in result.warnings) == (name == "bundle-format-1")


def quantized(folder):
    (folder / "model.pte").unlink()
    seal(folder, read_manifest(folder).quantized())


def checks_of_a_verified_bundle():
    manifest = json.loads((FIXTURES / "bundle-format-1/manifest.json").read_text())
    return {key: manifest[key] for key in ("verification", "quality")}


def made_to_look_verified(folder, **more):
    edit_json(folder / "manifest.json", **checks_of_a_verified_bundle(), **more)


def old_and_made_to_look_verified(folder):
    shutil.rmtree(folder)
    shutil.copytree(FIXTURES / "bundles-0.1.0/phi3-SM8550-kv", folder)
    made_to_look_verified(folder)


@pytest.mark.parametrize(
    ("options", "spoil", "message"),
    [
        ({"verification": None}, None, "never ran on the emulator"),
        ({"quality": None}, None, "quality was never measured"),
        ({"settings": {"emulator": True}}, None, "written for the emulator"),
        ({"settings": {"soc": "SM8550"}}, None, "both for SM8550"),
        ({"weights": "second"}, None, "different checkpoints or adapters"),
        ({"system": "Be kind."}, None, "differ in their system prompt"),
        ({}, quantized, "is a quantized model"),
        ({}, shutil.rmtree, "is not a bundle"),
        ({}, lambda folder: (folder / "manifest.json").unlink(), "is not a bundle and holds none"),
        ({}, lambda folder: (folder / "model.pte").write_bytes(b"x"), "model.pte is missing or does not match"),
        ({}, lambda folder: edit_json(folder / "app/qexport.json", x=1), "qexport.json is missing or does not match"),
        ({}, lambda folder: (folder / "tokenizer.json").unlink(), "tokenizer.json is missing"),
        ({"verification": None}, made_to_look_verified, "manifest.json does not match its checksum"),
        ({"verification": None}, lambda folder: made_to_look_verified(folder, checksum=None), "was edited"),
        ({}, old_and_made_to_look_verified, "was edited"),
    ],
)
def test_one_unfit_bundle_stops_the_release_before_anything_is_written(tmp_path, target, options, spoil, message):
    good, bad = sealed_bundle(tmp_path / "good", "SM8550"), sealed_bundle(tmp_path / "bad", "SM8650", **options)
    if spoil:
        spoil(bad)
    with pytest.raises(InputError, match=message) as refusal:
        qexport.publish([good, bad], target)
    assert not target.parent.exists() and "Be " not in str(refusal.value)


def test_no_system_prompt_and_an_empty_one_are_the_same(tmp_path, target):
    bundles = [sealed_bundle(tmp_path / soc, soc, system=system) for soc, system in (("SM8550", None), ("SM8650", ""))]
    assert qexport.publish(bundles, target).published == ["SM8550", "SM8650"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["out/SM8550"], "inside the bundle"),
        (["out/SM8650/app/release"], "inside the bundle"),
        (["link/release"], "inside the bundle"),
        (["site/index.json"], "is not a folder"),
        (["site/index.json/release"], "cannot be written"),
        (["site"], "did not write"),
        (["later"], "has format 2"),
        ([""], "empty or an address"),
        (["s3://bucket/release"], "empty or an address"),
        (["acme/assistant", "--public"], "--public applies to the Hub"),
    ],
)
def test_a_wrong_target_is_refused_and_left_as_it_was(capsys, monkeypatch, tmp_path, out, arguments, message):
    monkeypatch.chdir(tmp_path)
    for name, index in {"site": {"chips": {}}, "later": {"written_by": "qexport", "format_version": 2}}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "index.json").write_text(json.dumps(index))
    (tmp_path / "link").symlink_to(out / "SM8750")
    before = sorted(tmp_path.rglob("*")), contents(tmp_path)
    result = run(capsys, "publish", "out/SM8550", "--to", *arguments)
    assert result.code == 2 and message in result.words
    assert (sorted(tmp_path.rglob("*")), contents(tmp_path)) == before
