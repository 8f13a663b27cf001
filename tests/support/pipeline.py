"""The pipeline's stages in the test's own process, with the real compiler and emulator."""

import functools
import uuid

import torch

from qexport.artifact.model import QuantizedModel
from qexport.bundle.manifest import QUANTIZED
from qexport.host import sdk
from qexport.host.cache import Entry
from qexport.htp.contract import check_contract
from qexport.htp.emulator import Emulator
from qexport.htp.interface import Interface
from qexport.htp.lower import lower
from qexport.models.sections import Decoder
from qexport.quantize.quantizer import quantize_model
from qexport.runner import GRAPH_REVISION, Target
from qexport.runtime.session import FloatSession, RunnerSession
from qexport.runtime.simulation import Simulation

from support.checkpoints import make_model
from support.tokens import CONTEXT, calibration_windows, make_recipe, quiet, random_tokens

PREFILL = 16
GENERIC = {"layout": "generic", "mode": "kv", "prefill": None}


def quantize(model, recipe="16a8w", context=CONTEXT, **changes):
    sdk.activate()
    entry = Entry("test", uuid.uuid4().hex)
    quantize_model(Decoder(model, context), calibration_windows(context), make_recipe(recipe, **changes), entry, quiet)
    return QuantizedModel(entry.folder / QUANTIZED)


def make_target(quantized, **changes):
    fields = {"soc": "SM8550", "mode": "hybrid", "context": quantized.decoder.context, "prefill": PREFILL}
    fields |= {"weight_sharing": False, "emulator": True, "shards": (quantized.decoder.depth,), "mask_rank": 4}
    return Target(**fields | {"graph_revision": GRAPH_REVISION} | changes)


def compile_file(quantized, target, folder):
    sdk.activate()
    path = folder / f"{uuid.uuid4().hex}.pte"
    lower(Interface.of(quantized, target), target, path, quiet)
    return path


def emulate(quantized, folder, **changes):
    target = make_target(quantized, **changes)
    interface = Interface.of(quantized, target)
    return RunnerSession(Emulator(compile_file(quantized, target, folder), interface), interface)


def drive(session, prompt=37, steps=3):
    """The logits of a prompt that spans several prefill calls and ends inside one, and of decode steps after it."""
    tokens = random_tokens(prompt + steps)
    session.reset()
    return torch.cat([session.feed(tokens[:prompt]), *(session.feed([token]) for token in tokens[prompt:])])


def float_logits(model, **lengths):
    return drive(FloatSession(model, 4096), **lengths)


def kl_from_float(quantized, model):
    """The simulation's, on text that nothing was calibrated on."""
    sessions, total = (FloatSession(model, CONTEXT), Simulation(quantized).session()), 0.0
    for seed in range(8):
        for session in sessions:
            session.reset()
        exact, rounded = (session.feed(random_tokens(CONTEXT, seed)).log_softmax(-1) for session in sessions)
        total += float((exact.exp() * (exact - rounded)).sum(-1).mean()) / 8
    return total


def error(actual, expected):
    """The worst row's relative error."""
    return float(((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).max())


@functools.cache
def tiny(recipe="16a8w", kv_bits=16, depth=2):
    """With an 8-bit cache it has R3 and two key heads, so that the cache's own slices and joins are there too."""
    model = make_model(num_hidden_layers=depth, num_key_value_heads=2 if kv_bits == 8 else 1)
    return quantize(model, recipe, kv_bits=kv_bits, r3=kv_bits == 8)


def check_file(path, quantized, target):
    check_contract(path, Interface.of(quantized, target), len(target.shards))
