"""The simulation against the emulator where the HTP rounds in its own way, and its fast paths against a session."""

import pytest

from qexport.data.chat import Passage, shown
from qexport.data.eval_set import Prompt
from qexport.host import snapshots
from qexport.host.cache import Entry
from qexport.inference.session import FloatSession, greedy, simulated_session
from qexport.quantized import host_section, simulation
from qexport.quantized.simulation import Simulation
from qexport.verify import quality, samples
from qexport.verify.samples import ANSWER_TOKENS

from support.checkpoints import make_model
from support.pipeline import CONTEXT, PREFILL, emulate, error, quantize, quiet, random_tokens, tiny

pytestmark = pytest.mark.xdist_group("lowering")


def test_sums_lose_their_low_bits_as_on_the_emulator(tmp_path, monkeypatch):
    monkeypatch.setattr("qexport.quantize.ranges.HEADROOM", 20)  # as one huge activation would widen the ranges
    model = quantize(make_model(num_hidden_layers=1), "16a4w")
    session = emulate(model, tmp_path)
    inputs = session.inputs(session.prefill, random_tokens(PREFILL))

    def offsets():
        """Of each channel of the first values. What differs from token to token mostly cancels."""
        emulated, simulated = (
            call(session.prefill, inputs)["new_values_0"] for call in (session.call, Simulation(model))
        )
        return (emulated - simulated).mean(2).norm()

    with_them = offsets()
    monkeypatch.setattr(simulation, "with_truncation", lambda operands, grids: operands)
    assert offsets() > 3 * with_them


@pytest.mark.slow
@pytest.mark.parametrize(("soc", "kv_bits"), [("SM8550", 16), ("SM8450", 8)])
def test_a_wide_softmax_rounds_down_as_on_the_emulator(soc, kv_bits, tmp_path, monkeypatch):
    model = make_model(num_hidden_layers=1, attention_bias=True)
    attention = model.model.layers[0].self_attn
    for weight in attention.q_proj.parameters():
        weight.data *= 0.1  # attention is spread over all slots
    attention.v_proj.bias.data *= 20  # and its result is most of the layer's
    attention.o_proj.bias.data = -attention.o_proj.weight.data @ attention.v_proj.bias.data.repeat(2)
    quantized, tokens = quantize(model, "16a8w", 1024, kv_bits=kv_bits), random_tokens(1000)

    def last_rows(session):
        return session.feed(tokens)[-100:]

    emulated = last_rows(emulate(quantized, tmp_path, soc=soc, prefill=128))
    rounded_down = error(last_rows(simulated_session(quantized)), emulated)
    monkeypatch.setattr(host_section, "ROUNDED_DOWN", "nothing")
    assert error(last_rows(simulated_session(quantized)), emulated) > 2 * rounded_down


def test_the_report_a_layer_at_a_time_is_that_of_a_session(tokenizer, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    monkeypatch.setattr(quality, "TOKENS_PER_CORE", CONTEXT)
    monkeypatch.setattr("qexport.models.kv_buffer.LOGITS_AT_ONCE", 20 * 320)
    reference, fast = FloatSession(make_model(), CONTEXT), Simulation(tiny("16a4w_block"))
    passages = [Passage(random_tokens(count, count), list(range(3, count))) for count in (64, 9, 41)]
    expected = quality.compare(reference, simulated_session(fast.model), passages, "random", "sim", quiet)
    measured = quality.compare_simulation(reference, fast, passages, "random", quiet)
    assert (measured.tokens, measured.top1_agreement) == (expected.tokens, pytest.approx(expected.top1_agreement, 0.02))
    assert [measured.kl, measured.perplexity] == pytest.approx([expected.kl, expected.perplexity], 1e-3)

    monkeypatch.setattr(snapshots, "EVERY_SECONDS", 0)
    stored, begun = snapshots.Snapshots(Entry("test", "report")), []

    def kill_at_the_end(done, total):
        if done == total:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        quality.compare_simulation(reference, fast, passages, "random", kill_at_the_end, stored)
    again = quality.compare_simulation(reference, fast, passages, "random", lambda done, _: begun.append(done), stored)
    assert (again, begun) == (measured, [2, 3])

    prompts = [Prompt("", random_tokens(count, count)) for count in (5, 50, 17)]
    answers = quality.with_answers(measured, reference, fast, tokenizer, prompts).answers
    stops = set(tokenizer.stop_tokens())
    for session, given in [(reference, "float_answer"), (simulated_session(fast.model), "quantized_answer")]:
        alone = (list(greedy(session, prompt.tokens, ANSWER_TOKENS, stops)) for prompt in prompts)
        assert [getattr(answer, given) for answer in answers] == [shown(tokenizer, tokens) for tokens in alone]


@pytest.mark.parametrize(
    "family",
    [{"model_type": "gemma2", "head_dim": 32, "sliding_window": 8}, {"model_type": "lfm2", "full_attn_idxs": [1]}],
)
def test_padding_changes_no_float_answer(family):
    reference, prompts = FloatSession(make_model(**family), CONTEXT), [random_tokens(count) for count in (3, 20)]
    alone = [list(greedy(reference, prompt, ANSWER_TOKENS, set())) for prompt in prompts]
    assert samples.answers(samples.float_steps(reference, prompts), prompts, [ANSWER_TOKENS] * 2, ()) == alone
