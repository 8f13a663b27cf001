"""The first half in an environment that has no ExecuTorch and no QNN, as on macOS and Windows."""

import importlib.util
import json
from pathlib import Path

import pytest

from support import other_system
from support.checkpoints import prose
from support.processes import flags

pytestmark = pytest.mark.without_compiler
BUNDLE = Path(__file__).parents[1] / "fixtures/bundles-0.2.0/gemma4-SM8550-hybrid"


@pytest.fixture(scope="module")
def run(cli, tmp_path_factory):
    present = [
        name for name in ("executorch", "onnxruntime_qnn", "pytorch_tokenizers") if importlib.util.find_spec(name)
    ]
    assert not present, "these tests need the environment that .ci/run makes for them"
    environment = other_system.environment(tmp_path_factory.mktemp("system"))

    def run(*arguments, **settings):
        result = cli(*arguments, "--json", env=environment, **settings)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    return run


@pytest.fixture(scope="module")
def quantized(run, checkpoint, tiny_options, tmp_path_factory):
    out = tmp_path_factory.mktemp("quantized") / "tiny"
    options = {name: value for name, value in tiny_options.items() if name != "prefill"}
    assert run("quantize", checkpoint, "--soc", "SM8550", "--out", out, *flags(options))["kind"] == "quantized"
    return out


def test_generate_and_chat_give_one_answer(run, quantized):
    answer = run("generate", quantized, "--prompt", "Größe 你好", "--max-tokens", 6)["text"]
    messages = run("chat", quantized, "--max-tokens", 6, input="Größe 你好\nwhy not?\n")["messages"]
    assert answer and [message["content"] for message in messages[:3]] == ["Größe 你好", answer, "why not?"]
    assert len(messages) == 4


def test_eval_finds_it_close_to_float(run, quantized, tmp_path):
    (text := tmp_path / "text.txt").write_text(prose()[-2000:], encoding="utf-8")
    assert 0 < run("eval", quantized, "--eval-text", text, "--eval-tokens", 128)["quality"]["kl"] < 0.25


@pytest.mark.parametrize("command", ["compile", "export", "verify"])
def test_the_second_half_says_in_one_line_where_it_runs(cli, quantized, checkpoint, tmp_path, command):
    target = "--soc", "SM8550", "--out", tmp_path / "out"
    result = cli(
        command, *{"compile": (quantized, *target), "export": (checkpoint, *target), "verify": (BUNDLE,)}[command]
    )
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1 and "Linux x86-64" in line
    assert not result.stdout and not (tmp_path / "out").exists()
