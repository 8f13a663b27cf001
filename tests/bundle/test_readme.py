import shlex
from pathlib import Path

import pytest
import torch

from qexport.bundle.describe import readme_of, runner_command
from qexport.bundle.manifest import Answer, read_manifest
from qexport.checkpoints.source import Source
from qexport.runners.records import runner_temperature

from support.inprocess import run

FIXTURE = Path(__file__).parents[1] / "fixtures/bundle-format-1"
pytestmark = pytest.mark.xdist_group("bundle")


def changed(manifest, **parts):
    return manifest.model_copy(update={name: getattr(manifest, name).model_copy(update=parts[name]) for name in parts})


def test_the_readme_names_the_model_its_adapter_and_the_notes():
    model = {"location": "base", "adapter": Source(location="lora")}
    manifest = changed(read_manifest(FIXTURE), model=model).model_copy(update={"notes": ["Images are left out."]})
    lines = readme_of(manifest).splitlines()
    assert lines[0].startswith("# `base` with `lora` for SM")
    assert {"| Model | `base` |", "| Adapter | `lora` |", "- `Images are left out.`"} <= set(lines)


def test_text_stays_text_in_the_readme(bundle):
    text = "a|b\n# `c` <i>\x00\x1b[2J\x9b\u202e"
    shown = r"`` a{}b # `c` <i>\x00\x1b[2J\x9b\u202e ``"
    answer = Answer(prompt="p", float_answer=text, quantized_answer="and so", quantized_cut=True)
    manifest = changed(bundle.manifest, quality={"answers": [answer]}).model_copy(update={"warnings": [text]})
    lines = readme_of(manifest).split("\n")
    assert "- " + shown.format("|") in lines
    assert "| `p` | " + shown.format("\\|") + " | `and so` … (cut) |" in lines
    assert all(line.isprintable() and (line.startswith("|") or "\\|" not in line) for line in lines)


@pytest.mark.parametrize("emulator", [False, True])
def test_commands_share_buffers_as_the_file_was_compiled(bundle, emulator):
    readme = readme_of(changed(bundle.manifest, settings={"emulator": emulator}))
    commands = [shlex.split(line) for line in readme.splitlines() if line.startswith("./qnn_llama_runner")]
    assert ["--shared_buffer" in command for command in commands] == [not emulator] * 2


def test_the_first_command_avoids_a_template_that_is_wrong(bundle):
    assert runner_command(bundle.manifest).endswith("--prompt 'Hello!'")
    wrong = changed(bundle.manifest, runner={"template_matches": False, "example_prompt": "hello.bin"})
    assert readme_of(wrong).split("./qnn_llama_runner")[1].split("\n")[0].endswith("--tokenized_prompt hello.bin")
    assert "--tokenized_prompt" in runner_command(changed(read_manifest(FIXTURE), runner={"template_matches": False}))


def test_the_android_steps_have_this_bundles_values(bundle):
    readme = (bundle.path / "README.md").read_text(encoding="utf-8")
    assert f'qnn-runtime:{bundle.manifest.versions["qnn"]}"' in readme
    assert "`tokenizer_android.json` and `app/qexport.json`" in readme and "qexport.Conversation(folder" in readme
    assert "--mode hybrid" in readme_of(changed(bundle.manifest, settings={"mode": "kv", "prefill": None}))


def test_the_converted_temperature_gives_codes_the_logits_distribution():
    codes, scale = torch.tensor([30000.0, 31000.0, 32500.0]), 0.0007
    on_device = torch.softmax(codes / runner_temperature(0.8, scale), 0)
    torch.testing.assert_close(on_device, torch.softmax((codes - 31234) * scale / 0.8, 0))


@pytest.mark.parametrize(
    "arguments",
    [
        ("inspect", "~nobody-here/x"),
        ("explain", "~nobody-here/x"),
        ("deploy", FIXTURE, "--runner", "~nobody-here/x", "--qnn-libs", "~nobody-here/y"),
    ],
)
def test_the_home_of_an_unknown_user_is_bad_input(capsys, arguments):
    result = run(capsys, *arguments)
    assert result.code == 2 and "~nobody-here/x" in result.words
