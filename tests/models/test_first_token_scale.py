"""A model whose first token is a thousand times as large as the others, as Granite 4.0's is."""

import pytest
import torch

from qexport.inference.session import FloatSession, simulated_session
from qexport.models import first_token_scale

from support import pipeline
from support.checkpoints import make_model
from support.pipeline import emulate, error, quantize, random_tokens

FIRST = 310  # a token that `random_tokens` never gives
TOKENS = [FIRST, *random_tokens(36)]


@torch.no_grad()
def model_with_a_sink():
    """Only FIRST has the hidden state's channel 0, and one neuron of layer 1 answers to that alone."""
    model = make_model(num_hidden_layers=4)
    layers, table = model.model.layers, model.model.embed_tokens.weight
    table[:, 0], table[FIRST, 0] = 0, 10
    for writer in (layers[0].self_attn.o_proj, layers[0].mlp.down_proj, layers[1].self_attn.o_proj):
        writer.weight[0] = 0
    for reader in (layers[1].mlp.gate_proj, layers[1].mlp.up_proj):
        reader.weight[0], reader.weight[0, 0] = 0, 100
    return model


@pytest.fixture(autouse=True)
def windows_that_start_with_it(monkeypatch):
    windows = [[FIRST, *window[1:]] for window in pipeline.calibration_windows()]
    monkeypatch.setattr(pipeline, "calibration_windows", lambda context: windows)


def test_an_ordinary_model_is_left_alone():
    assert first_token_scale.find_first_token_scale(make_model(), [TOKENS]) is None


@pytest.mark.slow
def test_scaling_the_first_token_leaves_the_others_their_precision(tmp_path, monkeypatch):
    model = model_with_a_sink()
    expected, scaled = FloatSession(model, 64).feed(TOKENS), quantize(model, "16a16w")
    assert scaled.header.first_token_scale["layer"] == 1
    session = emulate(scaled, tmp_path)
    assert error(torch.cat([session.feed(TOKENS[:-1]), session.feed(TOKENS[-1:])]), expected) < 0.04

    monkeypatch.setattr(first_token_scale, "TOLERATED", torch.inf)
    assert error(simulated_session(quantize(model, "16a16w")).feed(TOKENS), expected) > 0.08
