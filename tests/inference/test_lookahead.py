"""Lookahead decoding: the runner's tree, its mask on the emulator, and the text that it gives."""

import itertools

import pytest
import torch

from qexport.errors import GateError
from qexport.htp.call_shapes import Lookahead
from qexport.htp.emulator import Emulator
from qexport.inference.lookahead import continue_with_lookahead
from qexport.inference.session import greedy, simulated_session
from qexport.models.attention import additive_mask
from qexport.models.wiring import MASK
from qexport.plan.methods import LOOKAHEAD
from qexport.quantized.simulation import Simulation
from qexport.verify.comparison import compare

from support.pipeline import CONTEXT, check_file, compile_file, interface_for, make_target, random_tokens, tiny

pytestmark = pytest.mark.xdist_group("lowering")


def test_drafts_follow_their_column_and_guesses_the_newest_token():
    shape = Lookahead(window=3, ngram=4, guesses=2)
    drafts, guesses = [-1, 0, 1, 0, 1, 2, 3, 4, 5], [0, 9, 10, 0, 12, 13]
    assert (shape.tokens, shape.parents) == (15, drafts + guesses)


@pytest.mark.parametrize("shape", [LOOKAHEAD, Lookahead(window=2, ngram=4, guesses=2)], ids=str)
def test_it_writes_what_plain_decoding_does_in_fewer_calls(shape):
    simulation, prompt = Simulation(tiny()), random_tokens(3)
    expected = list(greedy(simulated_session(tiny()), prompt, 44, set()))
    session, calls = simulated_session(tiny(), shape), []
    text = [*prompt, int(session.feed(prompt)[-1].argmax())]
    session.call = lambda method, wires: calls.append(method) or simulation(method, wires)
    tokens = continue_with_lookahead(session, shape, text, lambda logits: int(logits.argmax()))
    assert [text[-1], *itertools.islice(tokens, 43)] == expected
    assert len(calls) < 43


def test_verification_covers_the_tree(tmp_path):
    target = make_target(tiny(), mode="lookahead", lookahead=LOOKAHEAD)
    path = compile_file(tiny(), target, tmp_path)
    check_file(path, tiny(), target)
    emulator, tokens = Emulator(path, interface_for(tiny(), target)), random_tokens(CONTEXT)
    assert compare(emulator, emulator.interface, tokens, "model.pte").logits_error < 0.02

    def causal(method, wires):
        """Each token sees all before it in the call, as it would in a prompt."""
        cached, hidden = int(wires["positions"][0, 0]), -tiny().mask.span
        mask = additive_mask(method.tokens, CONTEXT, cached, None, hidden)
        assert torch.equal(mask, wires[MASK]) == (method.name == "prefill_forward")
        return emulator(method, wires | {MASK: mask})

    with pytest.raises(GateError, match="in the decode step"):
        compare(causal, emulator.interface, tokens, "model.pte")
