"""Files for ExecuTorch's generic runner, on the emulator and under that runner itself."""

import json
import subprocess
import sys

import pytest

from qexport.errors import GateError
from qexport.inference.session import greedy, simulated_session
from qexport.runners.generic_emitter import GenericEmitter

from support.checkpoints import make_model
from support.families import remembering
from support.pipeline import GENERIC, compile_file, drive, emulate, error, make_target, quantize, tiny, verify

pytestmark = pytest.mark.xdist_group("lowering")

# In a process of its own, since the runner prints its answers.
RUNNER = """
import json, sys
from qexport.host import sdk
sdk.activate()
from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner
runner, answers = TextLLMRunner(sys.argv[1], sys.argv[2]), []
for prompt in sys.argv[3:]:
    pieces = []
    runner.reset()
    runner.generate(prompt, GenerationConfig(echo=False, max_new_tokens=12, temperature=0.0), pieces.append)
    answers.append(pieces)
print("\\nANSWERS", json.dumps(answers))
"""


def windowed(vocabulary):
    """Mistral's window has no mask under qnn_llama_runner."""
    model = make_model("mistral", sliding_window=6, num_key_value_heads=2, vocab_size=vocabulary)
    return quantize(model, kv_bits=8, r3=True)


def with_a_state(vocabulary):
    return quantize(remembering("qwen3_5_text", vocab_size=vocabulary))


@pytest.mark.slow
@pytest.mark.parametrize(("kv_bits", "soc"), [(16, "SM8550"), (8, "SA8295")])
def test_it_gives_the_logits_of_a_kv_file_to_the_end_and_after_a_reset(kv_bits, soc, tmp_path):
    model = tiny(kv_bits=kv_bits)
    generic, expected = (
        emulate(model, tmp_path, soc=soc, **GENERIC),
        drive(emulate(model, tmp_path, soc=soc, mode="kv", prefill=None), 61),
    )
    assert error(drive(generic, 61), expected) < 1e-3
    assert error(drive(generic, 9, 0), expected[:9]) < 1e-3


def test_verification_runs_the_file_and_a_twin_and_finds_a_wrong_mask(tokenizer, tmp_path, monkeypatch):
    target = make_target(tiny(), shards=(1, 1), **GENERIC)
    runs = verify(compile_file(tiny(), target, tmp_path), tiny(), target, tokenizer).runs
    assert [(run.file, run.positions) for run in runs] == [("model.pte", [0, 1, 2]), ("twin", [62, 63])]

    original = GenericEmitter._compare

    def forgetful(self, op, name, numbers, *rest):
        """Late slots stay hidden, which the first positions cannot show."""
        return original(self, op, name, numbers.masked_fill(numbers > 20, 99) if "mask" in name else numbers, *rest)

    monkeypatch.setattr(GenericEmitter, "_compare", forgetful)
    with pytest.raises(GateError, match="at position 62"):
        verify(compile_file(tiny(), target, tmp_path), tiny(), target, tokenizer)


@pytest.mark.slow
@pytest.mark.parametrize("make", [windowed, with_a_state])
def test_executorchs_runner_answers_stops_and_starts_anew(make, tokenizer, tmp_path):
    model = make(len(tokenizer.inner))
    shards = (1, len(model.wiring.layers) - 1)
    target = make_target(model, shards=shards, **GENERIC)
    session = emulate(model, tmp_path, shards=shards, **GENERIC)
    # The usual text starts with a token whose query is square to its key, so rounding decides its output's sign.
    assert error(drive(session, seed=2), drive(simulated_session(model), seed=2)) < 0.05

    prompts = ["the river stone carries light over seven quiet hills", "why not wait for rain"]
    first, second = ([*greedy(session, tokenizer.encode(prompt), 12, set())] for prompt in prompts)
    stop = next(token for token in first[4:] if token not in first[:4])
    program = compile_file(model, target, tmp_path, [stop])
    # Without a decoder the runner gives each token's name, where half a character would not reach Python.
    names = json.loads((tokenizer.folder / "tokenizer.json").read_text()) | {"decoder": None}
    (tmp_path / "tokenizer.json").write_text(json.dumps(names))
    arguments = [program, tmp_path / "tokenizer.json", *prompts, prompts[0]]
    result = subprocess.run([sys.executable, "-c", RUNNER, *arguments], capture_output=True, errors="replace")
    expected = [answer[: answer.index(stop) + 1] if stop in answer else answer for answer in (first, second, first)]
    answers = json.loads(result.stdout.partition("ANSWERS")[2].splitlines()[0])
    assert answers == [tokenizer.inner.convert_ids_to_tokens(answer) for answer in expected]
