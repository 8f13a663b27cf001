"""Layers that remember by other means than attention, in both layouts."""

import functools

import pytest
import torch

from qexport.errors import GateError
from qexport.htp import delta_ops
from qexport.htp.call_shapes import Method
from qexport.htp.ops import Ops
from qexport.htp.passes import captured
from qexport.htp.taps import with_taps_together
from qexport.inference.session import simulated_session
from qexport.models.sections import Decoder
from qexport.runners.generic_emitter import GenericEmitter
from qexport.runners.qnn_text_emitter import QnnEmitter
from qexport.verify.float_check import check_parity
from qexport.verify.state_check import check_state

from support.families import remembering
from support.pipeline import GENERIC, compile_file, drive, emulate, error, float_logits, make_target, quantize, verify
from support.tokens import CONTEXT, random_tokens

pytestmark = pytest.mark.xdist_group("state")

QWEN, LFM2 = "qwen3_5_text", "lfm2"
TOLERANCE = 0.04  # as for every family
LAYOUTS = {"qnn": {}, "generic": GENERIC}


@functools.cache
def quantized(family, context=CONTEXT):
    return quantize(remembering(family), "16a16w", context)


@pytest.mark.parametrize("family", [QWEN, LFM2])
def test_padding_and_an_earlier_conversation_leave_the_simulated_state_alone(family):
    session = simulated_session(quantized(family))
    drive(session, 9, 2)
    assert session.stride > 37
    assert error(drive(session), float_logits(remembering(family))) < TOLERANCE


def test_the_float_check_sees_a_decay_that_is_slightly_wrong():
    decoder = Decoder(remembering(QWEN), 512)

    def forgetful(name, *tokens):
        section = decoder.section(name, *tokens)
        if name == "layers.0":
            section.layer.linear_attn.log_rates[1] += 0.1
        return section

    assert check_parity(decoder, decoder.section) < 1e-4
    with pytest.raises(GateError, match=r"at position \d\d\d"):
        check_parity(decoder, forgetful)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [(QWEN, {}), (QWEN, {"shards": (1, 2), "soc": "SM8750"}), (QWEN, GENERIC), (LFM2, {"shards": (2, 1)})],
)
def test_a_file_follows_transformers_through_turns_and_conversations(family, settings, tmp_path):
    session, tokens = emulate(quantized(family), tmp_path, **settings), random_tokens(CONTEXT)
    drive(session, 21, 2)
    session.reset()
    turns = [(0, 19), (19, 20), (20, 21), (21, 27), *((start, start + 1) for start in range(27, 30))]
    logits = torch.cat([session.feed(tokens[start:stop]) for start, stop in turns])
    assert error(logits, remembering(family)(torch.tensor([tokens[:30]])).logits[0].detach()) < TOLERANCE


def verified(family, layout, tokenizer, folder):
    model = quantized(family)
    target = make_target(model, **LAYOUTS[layout])
    return verify(compile_file(model, target, folder), model, target, tokenizer)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "layout"), [(QWEN, "qnn"), (QWEN, "generic"), (LFM2, "qnn")])
def test_a_right_file_verifies(family, layout, tokenizer, tmp_path):
    verification = verified(family, layout, tokenizer, tmp_path)
    assert (verification.state and verification.state.tokens) == (CONTEXT if family == QWEN else None)


def without_reset(patch):
    patch.setattr(Ops, "less", lambda ops, numbers, other, less=Ops.less: less(ops, numbers - 1, other))


def with_padding_in_the_state(patch):
    """The slot after the last valid one counts too."""
    right = delta_ops._left_of_past

    def left_of_past(ops, losses, position):
        return right(ops, losses, ops.add(position, ops.constant(torch.ones(1, 1)), None))

    patch.setattr(delta_ops, "_left_of_past", left_of_past)


def with_wrong_decay(patch):
    patch.setattr(delta_ops, "decays_of", lambda steps, rates, right=delta_ops.decays_of: right(steps, rates + 1))


def with_window_one_step_off(patch):
    def window(emitter, history, right=QnnEmitter._window):
        slots, filled = right(emitter, history)
        return emitter.ops.add(slots, emitter.ops.constant(torch.ones(1)), None), filled

    def look_up(emitter, name, table, right=GenericEmitter._look_up):
        return right(emitter, name, table.roll(1, 0) if name == "reads" else table)

    patch.setattr(QnnEmitter, "_window", window)
    patch.setattr(GenericEmitter, "_look_up", look_up)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plant", "family", "layout"),
    [
        (without_reset, QWEN, "generic"),
        (without_reset, LFM2, "qnn"),
        (with_padding_in_the_state, QWEN, "qnn"),
        (with_wrong_decay, QWEN, "generic"),
        (with_wrong_decay, QWEN, "qnn"),
        (with_window_one_step_off, QWEN, "generic"),
        (with_window_one_step_off, LFM2, "qnn"),
    ],
)
def test_a_planted_fault_exits_3(plant, family, layout, tokenizer, tmp_path, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(GateError) as raised:
        verified(family, layout, tokenizer, tmp_path)
    assert raised.value.exit_code == 3


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_decay_too_slight_for_one_step_shows_over_the_context(layout, tmp_path, monkeypatch):
    model, tokens = quantized(QWEN, 512), random_tokens(512)
    target = make_target(model, **{"prefill": 128} | LAYOUTS[layout])  # the default, at which QNN has other kernels
    run = check_state(model, target, tokens, tmp_path)
    assert run.error < 0.01
    monkeypatch.setattr(delta_ops, "decays_of", lambda *given, right=delta_ops.decays_of: right(*given) * 0.9990)
    with pytest.raises(GateError, match="drifts"):
        check_state(model, target, tokens, tmp_path)


@pytest.mark.slow
def test_the_rule_compiles_right_at_the_real_size_of_a_head(tmp_path):
    model = quantize(remembering(QWEN, linear_key_head_dim=128, linear_value_head_dim=128), "16a16w")
    assert check_state(model, make_target(model, **GENERIC), random_tokens(CONTEXT), tmp_path).error < 0.01


@pytest.mark.slow
@pytest.mark.parametrize(("family", "sums"), [(QWEN, 3), (LFM2, 0)])
def test_a_decode_step_sums_an_even_number_of_taps_at_once(family, sums):
    model, method = quantized(family), Method("step", 1, CONTEXT)
    template = with_taps_together(captured(model, "layers.0", method))
    assert sum(op.type == "ReduceSum" for op in template.ops) == sums
