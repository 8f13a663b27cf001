import functools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers.masking_utils import create_causal_mask

from qexport.htp.call_shapes import Method
from qexport.inference.session import FloatSession, RunnerSession
from qexport.models.attention import IMPLEMENTATION, additive_mask
from qexport.models.sections import Decoder
from qexport.quantized.encodings import Encoding

from support.checkpoints import make_model
from support.pipeline import CONTEXT, error, random_tokens


class FloatGraphs:
    """The wrapped float sections, with what RunnerSession needs to know of a quantized model."""

    mask = Encoding.spanning(-1e4, 0)

    def __init__(self, model):
        self.decoder = Decoder(model, CONTEXT)
        self.wiring = self.decoder.wiring
        self.sections = {name: self.decoder.section(name) for name in self.decoder.section_names}

    def __call__(self, method, inputs):
        wires = {name: rows.clamp(min=-20) if name.startswith("past_") else rows for name, rows in inputs.items()}
        for name, section in self.wiring.sections.items():
            wires |= zip(section.outputs, self.sections[name](*(wires[wire] for wire in section.inputs)), strict=True)
        return wires


@functools.cache
def windowed():
    model = make_model("gemma2", head_dim=32, sliding_window=20, layer_types=["sliding_attention", "full_attention"])
    return FloatGraphs(model), FloatSession(model, CONTEXT).feed(random_tokens(CONTEXT))


@given(st.integers(2, 20), st.lists(st.integers(1, CONTEXT - 1), unique=True, max_size=8))
def test_any_split_into_prefill_and_decode_calls_gives_the_float_logits(prefill, cuts):
    graphs, expected = windowed()
    session, parts = (
        RunnerSession(graphs, graphs, [Method("decode", 1, CONTEXT), Method("prefill", prefill, CONTEXT)]),
        torch.tensor(random_tokens(CONTEXT)).tensor_split(sorted(cuts)),
    )
    assert error(torch.cat([session.feed(part.tolist()) for part in parts]), expected) < 1e-4


@pytest.mark.parametrize(
    ("window", "rows"),
    [(None, ["###..#..", "###..##.", "###..###"]), (3, [".##..#..", "..#..##.", ".....###"])],
)
def test_the_mask_has_the_runners_layout(window, rows):
    mask = additive_mask(tokens=3, columns=8, cached=3, window=window, hidden=-1.0)
    assert ["".join("#" if value == 0 else "." for value in row) for row in mask[0, 0]] == rows


def test_transformers_builds_masks_through_our_interface():
    config = make_model().config
    config._attn_implementation = IMPLEMENTATION
    mask = create_causal_mask(config, torch.zeros(1, 3, 64), None, None)
    assert torch.equal(mask[0, 0], torch.ones(3, 3, dtype=torch.bool).tril())


def test_wrapping_leaves_the_original_model_as_it_is():
    model = make_model()
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    for section in FloatGraphs(model).sections.values():
        for buffer in section.buffers():
            buffer.zero_()
    torch.testing.assert_close(model.state_dict(), before)
    assert model.config._attn_implementation == "eager"
