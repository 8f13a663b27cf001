import json
import shutil
import struct
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
from executorch.exir._serialize._program import deserialize_pte_binary
from pytorch_tokenizers import CppHFTokenizer
from transformers import AutoTokenizer

from qexport.bundle.describe import readme_of
from qexport.device.prompt import invocation_for

from support.inprocess import run

FORMAT_1 = Path(__file__).parents[1] / "fixtures/bundle-format-1"
pytestmark = pytest.mark.xdist_group("bundle")


@pytest.fixture
def deploy(phone, bundle, capsys):
    def call(*arguments, folder=bundle.path):
        return run(capsys, "deploy", folder, "--runner", phone.runner, "--qnn-libs", phone.sdk, *arguments)

    return call


def ids_on(phone):
    return [token for (token,) in struct.iter_unpack("<Q", phone.files["prompt.bin"].read_bytes())]


def chat_ids(bundle, prompt):
    turn = [{"role": "user", "content": prompt}]
    return AutoTokenizer.from_pretrained(bundle.path).apply_chat_template(turn, add_generation_prompt=True)["input_ids"]


def test_pushes_runs_and_prints_the_answer(deploy, phone, bundle):
    result = deploy()
    assert result.code == 0, result.err
    assert result.out.startswith("An [bold]answer[/bold] 你好\n")
    assert "30 tokens, 60.0 tokens/s" in result.out
    assert f"{10 * len(ids_on(phone)):.1f} tokens/s" in result.out
    assert phone.files["model.pte"].read_bytes() == (bundle.path / "model.pte").read_bytes()
    assert {"tokenizer.json", "tokenizer_config.json"} < set(phone.files)
    assert not {"quantized.safetensors", "libQnnHtpV75Skel.so", "libQnnHtpV75Stub.so"} & set(phone.files)
    assert "--shared_buffer" in phone.files["arguments"].read_text().splitlines()
    own = ["--tokenized_prompt", "prompt.bin", "--output_path", "outputs.txt"]
    settings = bundle.manifest.settings
    assert phone.files["arguments"].read_text().splitlines() == [
        *settings.runner.arguments(settings, bundle.manifest.runner),
        *own,
    ]


def test_pushes_only_what_differs(deploy, phone):
    deploy()
    assert json.loads(deploy("--json").out)["pushed"] == []
    model = phone.files["model.pte"]
    model.write_bytes(bytes(model.stat().st_size))
    assert json.loads(deploy("--json").out)["pushed"] == ["model.pte"]


def test_prompts_and_paths_stay_text(deploy, phone, bundle, tmp_path):
    prompt = "'\"$(>x)\n你好"
    folder = shutil.copytree(bundle.path, tmp_path / "é 'a'; $(>x)")
    result = deploy("--prompt", prompt, folder=folder)
    assert result.code == 0, result.err
    assert ids_on(phone) == chat_ids(bundle, prompt)
    assert not list(tmp_path.rglob("x"))


def test_dry_run_needs_no_runner_and_no_libraries(bundle, capsys):
    result = run(capsys, "deploy", bundle.path, "--dry-run")
    assert result.code == 0 and all(
        f"push {name}" in result.out for name in ("qnn_llama_runner", "libQnnHtpV73Skel.so")
    )
    assert run(capsys, "deploy", bundle.path).code == 2


def test_the_device_gets_the_system_prompt(deploy, phone, bundle):
    assert deploy("--system", "seven boats", "--prompt", "why?").code == 0
    turns = [{"role": "system", "content": "seven boats"}, {"role": "user", "content": "why?"}]
    expected = AutoTokenizer.from_pretrained(bundle.path).apply_chat_template(turns, add_generation_prompt=True)
    assert ids_on(phone) == expected["input_ids"]


def test_dry_run_asks_no_device_and_its_commands_work(deploy, phone, bundle):
    commands = deploy("--dry-run", "--serial", "abc123", "--prompt", "why $(not)?").out
    assert phone.calls == ""
    done = subprocess.run(["sh", "-ec", commands], capture_output=True, text=True, check=True)
    assert "An [bold]answer" in done.stdout
    assert ids_on(phone) == chat_ids(bundle, "why $(not)?")


@pytest.mark.parametrize(
    ("devices", "arguments", "code", "message"),
    [
        ((), (), 1, "No device is connected"),
        (("a\tdevice", "b\tdevice"), (), 2, "Several devices are connected: a, b. Choose one with --serial"),
        (("a\tdevice",), ("--serial", "b"), 2, "No device has the serial 'b'"),
        (("a\tunauthorized",), (), 1, "allow USB debugging"),
        (("a\toffline",), (), 1, "adb reconnect"),
        (("a\tno permissions (missing udev rules?)",), (), 1, "Add a udev rule"),
    ],
)
def test_each_state_of_adb_has_its_message(deploy, phone, devices, arguments, code, message):
    phone.set_devices(*devices)
    result = deploy(*arguments)
    assert (result.code, phone.files) == (code, {})
    assert message in result.words


def test_serial_chooses_among_devices(deploy, phone, monkeypatch):
    phone.set_devices("a\tunauthorized", "b\tdevice", "c\tdevice")
    monkeypatch.setenv("ANDROID_SERIAL", "c")
    assert json.loads(deploy("--json").out)["serial"] == "c"
    assert json.loads(deploy("--json", "--serial", "b").out)["serial"] == "b"


def test_without_adb(deploy, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    result = deploy()
    assert result.code == 1 and "adb was not found" in result.words


@pytest.mark.parametrize("moment", ["^push.*libQnnHtp.so", "eval_mode"])
def test_a_lost_connection_is_named_and_the_next_try_resumes(deploy, phone, moment):
    phone.unplug_at(moment)
    result = deploy()
    assert result.code == 1 and "connection to abc123 was lost" in result.words
    phone.plug_in()
    pushed = json.loads(deploy("--json").out)["pushed"]
    assert "model.pte" not in pushed
    assert ("libQnnHtp.so" in pushed) == ("push" in moment)


FULL_DISK = "echo 'Filesystem 1024-blocks Used Available Capacity Mounted on'; echo '/dev/dm-5 900 890 10 99% /data'"
X86_PROGRAM = Path("/bin/sh")
ARM_HEADER = b"\x7fELF\2\1\1".ljust(18, b"\0") + b"\xb7\0"


def link_against(phone, c_library):
    next(phone.sdk.rglob("libQnnHtp.so")).write_bytes(ARM_HEADER + b"\0" + c_library + b"\0v2.51.0.260101120000")


@pytest.mark.parametrize(
    ("spoil", "code", "message"),
    [
        (lambda phone: phone.set_chip("SM8450", "QTI"), 3, "Export with --soc SM8450"),
        (lambda phone: phone.set_chip("MT6989", "Mediatek"), 3, "'MT6989' by 'Mediatek'"),
        (lambda phone: phone.set_command("df", FULL_DISK), 3, "Free some space"),
        (lambda phone: phone.set_libraries("2.37.0"), 3, "QNN 2.37.0 refuses"),
        (lambda phone: next(phone.sdk.rglob("*73Skel.so")).write_text("v2.60.0.260101120000"), 3, "different versions"),
        (lambda phone: next(phone.sdk.rglob("*73Skel.so")).unlink(), 2, "has no libQnnHtpV73Skel.so"),
        (lambda phone: phone.backend.unlink(), 2, "needs libqnn_executorch_backend.so"),
        (lambda phone: phone.runner.unlink(), 2, "is not a file"),
        (lambda phone: shutil.copy(X86_PROGRAM, phone.runner), 2, "not built for 64-bit Arm"),
        (lambda phone: link_against(phone, b"libc.so.6"), 2, "built for Linux with glibc"),
        (lambda phone: phone.set_chip("SM8750P", "QTI"), 3, "Export with --soc SM8750."),
    ],
)
def test_a_mismatch_is_refused_before_any_push(deploy, phone, spoil, code, message):
    spoil(phone)
    result = deploy()
    assert (result.code, phone.files) == (code, {})
    assert message in result.words


def test_a_variant_of_the_chip_with_android_libraries_is_accepted(deploy, phone):
    phone.set_chip("SM8550P", "QTI")
    link_against(phone, b"libc.so")
    result = deploy()
    assert result.code == 0 and "Make sure" not in result.words


def test_bundles_with_names_outside_ascii_get_folders_of_their_own(deploy, bundle, tmp_path):
    copies = [shutil.copytree(bundle.path, tmp_path / name) for name in ("模型一", "模型二")]
    first, second = (json.loads(deploy("--json", folder=copy).out)["folder"] for copy in copies)
    assert first != second and first.isascii()


def test_the_temperature_is_divided_by_the_logits_scale(deploy, phone, bundle):
    for folder in (bundle.path, FORMAT_1):  # the older manifest lacks the scale
        plans = deserialize_pte_binary((folder / "model.pte").read_bytes()).program.execution_plan
        scale = next(plan.values[0].val.double_val for plan in plans if plan.name == "get_logits_scale")
        words = deploy("--dry-run", "--temperature", "0.8", folder=folder).out.split()
        assert float(words[words.index("--temperature") + 1]) == pytest.approx(0.8 / scale, rel=1e-5)


@pytest.mark.parametrize("temperature", ["-1", "nan", "inf"])
def test_a_bad_temperature_is_refused(deploy, phone, temperature):
    result = deploy("--temperature", temperature)
    assert (result.code, phone.calls) == (2, "") and "is not from 0 to 100" in result.words


def test_a_device_that_does_not_name_its_chip_gets_a_note(deploy, phone):
    phone.set_chip("", "")
    result = deploy()
    assert result.code == 0 and "Make sure that it is a SM8550" in result.words


@pytest.mark.parametrize(("prompt", "message"), [(" ", "empty"), ("\udcff", "not UTF-8"), ("a b " * 99, "takes 48")])
def test_a_bad_prompt_is_refused(deploy, phone, prompt, message):
    result = deploy("--prompt", prompt)
    assert (result.code, phone.calls) == (2, "")
    assert message in result.words


@pytest.mark.parametrize(
    ("runner", "logcat", "message"),
    [
        ("echo 'Using newer context binary on old SDK' >&2; exit 134", ":", "older than the compiler"),
        ("exit 0", "echo \"E ExecuTorch: No method named 'prefill_forward' in program\"", "no prefill method"),
        ("echo something new; exit 139", ":", "The log ends with: something new"),
    ],
)
def test_a_failed_run_is_explained(deploy, phone, runner, logcat, message):
    phone.fail_with(runner)
    phone.set_command("logcat", logcat)
    result = deploy()
    assert (result.code, result.out) == (1, "")
    assert message in result.words
    assert Path(result.err.rpartition("Log: ")[2].strip()).read_text().strip()


def test_a_generic_answer_keeps_characters_that_are_spelled_in_bytes(bundle, tmp_path):
    manifest = bundle.manifest
    settings = manifest.settings.model_copy(update={"layout": "generic"})
    setup = manifest.runner.model_copy(update={"tokenizer_path": "tokenizer.json"})
    generic = SimpleNamespace(
        path=bundle.path, manifest=manifest.model_copy(update={"settings": settings, "runner": setup})
    )
    call, device = invocation_for(generic, "Hi", bundle.preamble, 0), CppHFTokenizer()
    file = tmp_path / call.arguments[call.arguments.index("--tokenizer_path") + 1]
    file.write_bytes(call.tokenizer)
    device.load(str(file))
    pieces = map(device.decode, AutoTokenizer.from_pretrained(bundle.path).encode("a 石 🙂<|im_end|>"))
    assert call.answer_in(f"{call.echo}{''.join(pieces)}\nPyTorchObserver {{}}") == "a 石 🙂"


def test_the_readme_calls_only_matching_ids_checked(bundle):
    def readme(**facts):
        setup = bundle.manifest.runner
        setup = setup.model_copy(update={"android": setup.android.model_copy(update=facts)})
        return readme_of(bundle.manifest.model_copy(update={"runner": setup}))

    assert "were checked" in readme() and "were checked" not in readme(ids_match=False)
