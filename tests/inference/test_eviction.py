"""The simulation past the context.

In a model of one layer, a token's keys and values depend on no other token. So after an eviction it must give what
transformers gives for the tokens that are left.
"""

import itertools

import pytest
import torch

from qexport.htp.call_shapes import Sinks
from qexport.inference.eviction import simulated_evicting_session
from qexport.inference.lookahead import continue_with_lookahead
from qexport.plan.methods import LOOKAHEAD

from support.checkpoints import make_model
from support.pipeline import error, make_target, quantize
from support.tokens import random_tokens

TOKENS = random_tokens(200)


@pytest.fixture(scope="module")
def models():
    model = make_model(num_hidden_layers=1)
    return model, quantize(model, "16a16w", r3=True)


def session_of(models, **changes):
    target = make_target(models[1], **{"prefill": 8, "sinks": Sinks(tokens=4, batch=16)} | changes)
    return simulated_evicting_session(models[1], target)


@torch.no_grad()
def distance(models, logits, tokens):
    return error(logits, models[0](torch.tensor([tokens])).logits[0, -1])


@pytest.mark.parametrize(
    ("changes", "count", "evictions"),
    # The runner evicts before a call of A tokens at the slot q if q + A > 64 - A.
    [({}, 56, 0), ({}, 57, 1), ({}, 200, 9), ({"mode": "kv", "prefill": None}, 63, 0)]
    + [({"mode": "kv", "prefill": None}, count, evictions) for count, evictions in ((64, 1), (79, 1), (80, 2))],
)
def test_a_long_prompt_leaves_the_sinks_and_the_newest_tokens(models, changes, count, evictions):
    session = session_of(models, **changes)
    logits = session.feed(TOKENS[:count])
    assert (len(logits), session.cached) == (count, count - 16 * evictions)
    assert distance(models, logits[-1], TOKENS[:4] + TOKENS[4 + 16 * evictions : count]) < 0.01
    assert not evictions or distance(models, logits[-1], TOKENS[16 * evictions : count]) > 0.03


def test_decoding_evicts_only_from_a_full_cache(models):
    session = session_of(models)
    session.feed(TOKENS[:56])
    steps = [(session.feed([token])[0], session.cached) for token in TOKENS[56:65]]
    assert [cached for _, cached in steps] == [*range(57, 64), 48, 49]
    assert distance(models, steps[-1][0], TOKENS[:4] + TOKENS[20:65]) < 0.01


def test_a_prompt_after_a_full_cache_loses_what_the_prefill_method_has_no_slots_for(models):
    """The tokens 56 to 59 are cut off. Their slots still hold what was there before the eviction."""
    session = session_of(models)
    for tokens in (TOKENS[:56], *([token] for token in TOKENS[56:60])):
        session.feed(tokens)
    left = TOKENS[:4] + TOKENS[20:56] + TOKENS[40:44] + TOKENS[60:65]
    assert distance(models, session.feed(TOKENS[60:65])[-1], left) < 0.01


def test_lookahead_goes_on_too(models):
    session = session_of(models, mode="lookahead", lookahead=LOOKAHEAD, prefill=16, sinks=Sinks(tokens=4, batch=28))
    text, rows = TOKENS[:30], []
    text.append(int(session.feed(text)[-1].argmax()))
    written = continue_with_lookahead(session, LOOKAHEAD, text, lambda row: rows.append(row) or int(row.argmax()))
    text = text + list(itertools.islice(written, 50))
    assert session.cached == 80 - 2 * 28 and distance(models, rows[-1], text[:4] + text[60:80]) < 0.01
