"""The pipeline's stages in the test's own process, with the real compiler and emulator."""

import functools
import uuid

import torch

from qexport.bundle.manifest import QUANTIZED
from qexport.checkpoints.architecture import read_architecture
from qexport.events import ignore
from qexport.host import sdk
from qexport.host.cache import Entry
from qexport.host.stages import Stages
from qexport.htp.contract import check_contract
from qexport.htp.passes import templates_of
from qexport.htp.template import Templates
from qexport.inference.session import FloatSession, simulated_session
from qexport.models.sections import Decoder
from qexport.quantize.quantizer import quantize_model
from qexport.quantized.model import QuantizedModel
from qexport.runners.target import Target
from qexport.verify.compilation import Compiler, session_on
from qexport.verify.emulator_check import probe_tokens
from qexport.verify.lowering import Program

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
    fields = {"soc": "SM8550", "mode": "hybrid", "context": quantized.wiring.context, "prefill": PREFILL}
    fields |= {"weight_sharing": False, "emulator": True, "shards": (len(quantized.wiring.layers),), "mask_rank": 4}
    return Target(**fields | changes)


def interface_for(quantized, target):
    return target.runner.interface(target, quantized)


def compiler_for(quantized, target, stop_tokens=()):
    architecture = read_architecture(quantized.header.config, "tiny")
    return Compiler(Stages(ignore, forks=False), quantized, target, stop_tokens, architecture, make_recipe("16a8w"))


def compile_file(quantized, target, folder, stop_tokens=()):
    """Under a new key, since a test may have changed the model or the code."""
    compiler = compiler_for(quantized, target, stop_tokens)
    program = compiler.program(uuid.uuid4().hex)
    compiler.compile(program)
    return program.file.replace(folder / f"{program.key}.pte")


def stored(path, quantized, target):
    return Program.stored(path, Templates.joined(templates_of(quantized, method) for method in target.file_methods))


def verify(path, quantized, target, tokenizer):
    """As `qexport verify` does."""
    tokens = probe_tokens(tokenizer, target.context)
    return compiler_for(quantized, target).verify(stored(path, quantized, target), tokens)


def emulate(quantized, folder, **changes):
    target = make_target(quantized, **changes)
    return session_on(compile_file(quantized, target, folder), interface_for(quantized, target))


def drive(session, prompt=37, steps=3, seed=1):
    """The logits of a prompt that spans several prefill calls and ends inside one, and of decode steps after it."""
    tokens = random_tokens(prompt + steps, seed)
    session.reset()
    return torch.cat([session.feed(tokens[:prompt]), *(session.feed([token]) for token in tokens[prompt:])])


def float_logits(model, **lengths):
    return drive(FloatSession(model, 4096), **lengths)


def kl_from_float(quantized, model):
    """The simulation's, on text that nothing was calibrated on."""
    sessions, total = (FloatSession(model, CONTEXT), simulated_session(quantized)), 0.0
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
    check_contract(path, interface_for(quantized, target), len(target.shards))
