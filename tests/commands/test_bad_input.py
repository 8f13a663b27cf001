"""Mistakes exit 2 with their value, reason and fix, show no traceback, and leave nothing behind."""

import json
import resource
import shutil
import subprocess
import sys

import pytest

from qexport.host import sdk

from support.checkpoints import make_model, prose, save_checkpoint
from support.inprocess import as_process


def small_limits():
    resource.setrlimit(resource.RLIMIT_DATA, (400 * 2**20,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (15, 15))


def assert_refused(result, *words):
    assert result.returncode == 2, result.stderr
    assert all(word in result.stderr for word in words), result.stderr
    assert "Traceback" not in result.stderr and not result.stdout


@pytest.fixture
def attempt(cli, capsys, checkpoint, tmp_path, monkeypatch):
    """Runs an export in an empty folder, and checks that it stays empty. With settings, it gets its own process."""
    (here := tmp_path / "here").mkdir()
    monkeypatch.chdir(here)

    def run(*flags, model=checkpoint, **settings):
        capsys.readouterr()
        result = cli(model, *flags, **settings) if settings else as_process(capsys, model, *flags)
        assert not list(here.iterdir())
        return result

    return run


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("", ["--soc is required", "qexport socs"]),
        ("--soc SM8551", ["'SM8551' is unknown", "getprop"]),
        ("--soc [bold]x[/]", ["'[bold]x[/]' is unknown"]),
        ("--soc SA8295 --recipe 16a4w_block", ["V68", "block weights need HTP V69", "--recipe 16a8w"]),
        ("--soc SM8550 --recipe 4bit", ["'4bit'", "16a4w_block"]),
        ("--soc SM8550 --mode fast", ["mode is 'fast'", "'hybrid', 'kv' or 'lookahead'"]),
        ("--soc SM8550 --context 128 --prefill 128", ["prefill 128 is not shorter", "--prefill 32"]),
        ("--soc SM8550 --context 4096", ["context 4096", "--context 2048"]),
        ("--soc SM8550 --max-size 1,5GB", ["max_size is '1,5GB'", "such as 120MB"]),
        ("--soc SM8550 --max-size 120", ["--max-size of 120 bytes", "No recipe fits in any layout or mode"]),
        ("--soc SM8550 --calib absent.txt", ["absent.txt", "No such file"]),
        ("--soc SM8550 --shards 3", ["3 shards", "2 layers"]),
        ("--soc SM8550 --runtime 1.0", ["1.0 is too old", "1.1 or later"]),
        ("--soc SM8550 --max-kl nan", ["max_kl is 'nan'"]),
        ("--soc SM8550 --out /proc/qexport/out", ["/proc/qexport/out cannot be written"]),
    ],
)
def test_a_wrong_flag(attempt, flags, words):
    assert_refused(attempt(*flags.split()), *words)


def test_a_huge_context_is_refused_within_small_limits(attempt):
    result = attempt("--soc", "SM8550", "--context", 10**9, preexec_fn=small_limits)
    assert_refused(result, "context is '1000000000'", "32768")


def test_debug_shows_the_traceback(attempt):
    result = attempt("--soc", "SM1", "--debug")
    assert result.returncode == 2 and "Traceback" in result.stderr


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b" \r\n\n", ["is empty"]),
        (b"one\ntw\xff", ["not UTF-8 text at line 2"]),
        (b"Two words.", ["too short", "1170"]),
    ],
)
def test_a_wrong_calibration_text(attempt, tmp_path, content, words):
    (tmp_path / "text [1].txt").write_bytes(content)
    assert_refused(attempt("--soc", "SM8550", "--calib", tmp_path / "text [1].txt"), "text [1].txt", *words)


def cut_weights(folder):
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])


def lfs_pointer(folder):
    (folder / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")


def missing_shard(folder):
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"w": "model-2.safetensors"}}))


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (cut_weights, ["model.safetensors is truncated"]),
        (lfs_pointer, ["Git LFS pointer", "git lfs pull"]),
        (missing_shard, ["model-2.safetensors", "is missing"]),
        (lambda folder: (folder / "config.json").unlink(), ["has no config.json"]),
        (lambda folder: (folder / "config.json").write_text("{"), ["config.json is not valid JSON"]),
        (
            lambda folder: (folder / "config.json").write_text('{"model_type": "bert"}'),
            ["not a supported architecture"],
        ),
        (lambda folder: (folder / "tokenizer.json").unlink(), ["has no tokenizer"]),
        (lambda folder: save_checkpoint(folder, make_model(vocab_size=300)), ["312 tokens", "embedding only 300"]),
        (shutil.rmtree, ["is not a folder"]),
    ],
)
def test_a_damaged_checkpoint(attempt, checkpoint, tmp_path, damage, words):
    damage(shutil.copytree(checkpoint, tmp_path / "model"))
    assert_refused(attempt("--soc", "SM8550", model=tmp_path / "model"), *words)


@pytest.mark.parametrize("force", [[], ["--force"]])
def test_a_folder_that_is_no_bundle_is_never_replaced(attempt, tmp_path, force):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/manifest.json").write_text('{"name": "my app"}')
    assert_refused(attempt("--soc", "SM8550", "--out", tmp_path / "out", *force), "not a bundle" if force else "exists")
    assert (tmp_path / "out/manifest.json").read_text() == '{"name": "my app"}'


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 12))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (LAUGHS, "50,000 values"),
        ("[" * 100_000, "16 levels"),
        ("a: &a [*a]", "16 levels"),
        ("# x\n" * 10**5, "262,144"),
    ],
    ids=["aliases", "nesting", "cycle", "size"],
)
def test_yaml_past_a_limit_is_refused_within_small_limits(attempt, tmp_path, content, words):
    (tmp_path / "recipe.yaml").write_text(content)
    assert_refused(attempt("--soc", "SM8550", "--recipe", tmp_path / "recipe.yaml", preexec_fn=small_limits), words)


def test_a_huge_calibration_file_is_read_only_at_its_start(checkpoint, tmp_path):
    with (tmp_path / "huge.txt").open("w", encoding="utf-8") as file:
        file.write(prose() * 400)
        file.truncate(2**30)
    script = "import sys, qexport; qexport.plan_export(sys.argv[1], 'SM8550', calib=sys.argv[2])"
    command = [sys.executable, "-c", script, checkpoint, tmp_path / "huge.txt"]
    result = subprocess.run(command, capture_output=True, text=True, preexec_fn=small_limits)
    assert result.returncode == 0, result.stderr


def test_a_users_sdk_is_honoured_or_named(attempt, tmp_path, monkeypatch):
    own = tmp_path / "sdk" / sdk.SDK_LAYOUT
    own.mkdir(parents=True)
    monkeypatch.setenv("QNN_SDK_ROOT", str(tmp_path / "sdk"))
    assert_refused(attempt("--soc", "SM8550"), "libQnnSystem.so is missing", "QNN_SDK_ROOT")
    for name in sdk.LIBRARIES:
        (own / name).write_bytes(b"\0v2.49.1.260101000000\0")
    assert (sdk.library_folder(), sdk.qnn_version()) == (own, "2.49.1")


@pytest.mark.parametrize("version", ["2.9.0", "2.37.0", "2.46.1"])
def test_an_sdk_that_would_compile_for_no_chip_is_refused(attempt, tmp_path, monkeypatch, version):
    (own := tmp_path / sdk.SDK_LAYOUT).mkdir(parents=True)
    for name in sdk.LIBRARIES:
        (own / name).write_text(f"v{version}.260101000000")
    monkeypatch.setenv("QNN_SDK_ROOT", str(tmp_path))
    assert_refused(attempt("--soc", "SM8550"), f"QNN {version} is too old", "2.47 or later")


def test_a_host_that_cannot_compile_says_so(monkeypatch):
    monkeypatch.setattr(sdk.platform, "machine", lambda: "aarch64")
    with pytest.raises(sdk.QexportError, match=r"aarch64.*Linux on x86-64"):
        sdk.check_host()
