"""Embeddings of 4 and 6 bits, on the emulator and in `embedding.pte`."""

from types import SimpleNamespace

import pytest
import torch
from executorch.runtime import Runtime

from qexport.errors import GateError
from qexport.host import sdk
from qexport.htp import packed_table
from qexport.htp.builder import GraphBuilder
from qexport.htp.call_shapes import Method
from qexport.htp.compile_options import CompileOptions
from qexport.htp.lower import compile_context
from qexport.htp.ops import Ops
from qexport.htp.program import Context, Edges, write_program
from qexport.htp.signature import Port
from qexport.htp.specs import compile_specs
from qexport.htp.token_table import check_token_table, write_token_table
from qexport.quantize.rounding import round_table
from qexport.quantized.encodings import Encoding

from support.checkpoints import make_model
from support.pipeline import GENERIC, compile_file, make_target, quantize, verify

OTHER_CHIPS = ["SA8295", "SM8450", "SM8750", "SM8850"]


def emulated_rows(table, tokens, encoding, soc, folder):
    """From a file that does nothing else."""
    sdk.activate()
    ports = SimpleNamespace(ports={}, inputs=[Port("tokens", tuple(tokens.shape))])
    ports.outputs = [Port("rows", (*tokens.shape, table.codes.shape[1]), encoding)]
    ops = Ops(GraphBuilder(), "embedding")
    ops.output(packed_table.looked_up(ops, table, ops.builder.input(*ports.inputs), encoding), *ports.outputs)
    graph, specs = ops.builder.graph, compile_specs(CompileOptions(soc, (1,), False, False))
    (folder / "context").write_bytes(compile_context({"forward": graph}, specs, soc))
    interface = SimpleNamespace(signatures={Method("forward", 1, 1): ports}, constants={}, plans_io=False)
    write_program([Context(folder / "context", {"forward": Edges.of(graph)})], interface, specs, folder / "rows.pte")
    program = Runtime.get().load_program(folder / "rows.pte")
    return encoding.dequantize(program.load_method("forward").execute([tokens.int()])[0])


@pytest.mark.parametrize("soc", ["SM8550", *(pytest.param(soc, marks=pytest.mark.slow) for soc in OTHER_CHIPS)])
@pytest.mark.parametrize(("bits", "count", "width"), [(6, 128, 576), (4, 128, 192), (6, 1, 64), (4, 1, 576)])
def test_the_graph_unpacks_each_code(bits, count, width, soc, tmp_path):
    torch.manual_seed(0)
    table, tokens = round_table(torch.randn(500, width) * torch.rand(500, 1), bits), torch.randint(500, (1, count))
    exact = table.codes * table.scales[:, None]
    encoding = Encoding.spanning(float(exact.min()), float(exact.max()))
    steps = (emulated_rows(table, tokens, encoding, soc, tmp_path) - exact[tokens]) / encoding.scale
    assert steps.abs().max() < 2  # a code of the largest row is a thousand of these


@pytest.mark.slow
def test_a_model_runs_as_simulated_and_codes_in_another_order_fail_the_check(tokenizer, tmp_path, monkeypatch):
    model, right = quantize(make_model(num_hidden_layers=1), embedding_bits=6), packed_table.packed
    for target in (make_target(model, weight_sharing=True, emulator=False), make_target(model, **GENERIC)):
        assert verify(compile_file(model, target, tmp_path), model, target, tokenizer).runs
    monkeypatch.setattr(packed_table, "packed", lambda table: right(table).roll(1, 1))
    with pytest.raises(GateError, match="does not match the simulation"):
        verify(compile_file(model, target, tmp_path), model, target, tokenizer)


# The losses are those of the best even grid for a normal distribution (Max, 1960).
@pytest.mark.parametrize(("bits", "loss"), [(4, 0.1074), (6, 0.0322)])
def test_a_table_on_the_cpu_is_as_small_as_its_bits_and_gives_every_row(bits, loss, tmp_path):
    rows = torch.randn(1000, 192, generator=torch.Generator().manual_seed(0))
    table, methods = round_table(rows, bits), [Method("kv_forward", 1, 64), Method("prefill_forward", 16, 64)]
    assert (table.dequantize() - rows).norm() < loss * rows.norm()
    write_token_table(table, methods, tmp_path / "embedding.pte")
    check_token_table(tmp_path / "embedding.pte", table, methods)
    assert (tmp_path / "embedding.pte").stat().st_size < rows.numel() * bits / 8 + 20_000
