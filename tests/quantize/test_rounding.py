from types import SimpleNamespace

import pytest
import torch
from executorch.backends.qualcomm.builders.node_visitor import NodeVisitor
from executorch.exir.dialects._ops import ops
from hypothesis import given
from hypothesis import strategies as st

from qexport.quant_recipes.recipe import WeightFormat
from qexport.quantize import rounding
from qexport.quantize.hessian import HessianFactor
from qexport.quantize.rounding import round_weight
from qexport.quantized.encodings import Encoding
from qexport.quantized.model import _pack, _unpack


def correlated_inputs(columns, seed=0):
    generator = torch.Generator().manual_seed(seed)
    mixing = torch.randn(columns, columns, generator=generator) * torch.logspace(0, -2, columns)[:, None]
    return torch.randn(4 * columns, columns, generator=generator) @ mixing


@st.composite
def matrices(draw):
    torch.manual_seed(draw(st.integers(0, 2**16)))
    rows, columns = draw(st.integers(1, 9)), 32 * draw(st.integers(1, 5))
    matrix = torch.randn(rows, columns) * torch.randn(columns).mul(draw(st.floats(0, 3))).exp()
    matrix[: draw(st.integers(0, 1))] = 0
    return matrix * 10.0 ** draw(st.integers(-4, 3))


@given(matrices(), st.sampled_from([16, 32, 64]), st.booleans())
def test_rounding_stays_on_the_lpbq_grid_and_survives_the_builder(matrix, block, gptq):
    inputs = correlated_inputs(matrix.shape[1])
    form = WeightFormat(bits=4, block=block).fitted(matrix.shape[1])
    weight = round_weight(matrix, form, HessianFactor.from_hessian(inputs.T @ inputs, form.block) if gptq else None)
    assert weight.codes.min() >= -8 and weight.codes.max() <= 7
    assert weight.block_steps.min() >= 1 and (weight.block_steps.amax(1) == 16).all()
    assert torch.equal(_unpack(_pack(weight.codes)), weight.codes)

    convolution = SimpleNamespace(target=ops.edge.aten.convolution.default, args=[False] * 9)
    node = SimpleNamespace(meta={"val": matrix[:, :, None, None]}, users=[convolution])
    attributes = {"encoding": None, "dtype": torch.int8, "quant_min": -8, "quant_max": 7}
    _, built = NodeVisitor({}, None, False).make_qnn_per_block_config(
        node, attributes | {"scale": weight.scales[:, None] * weight.block_steps}
    )
    assert built["block_scales"].tolist() == weight.block_steps.flatten().tolist()
    assert built["block_scale_offset"]["scale"].tolist() == weight.scales.tolist()


@pytest.mark.parametrize("form", [{"bits": 4, "block": 32}, {"bits": 4}, {"bits": 8}])
def test_gptq_at_least_halves_the_output_error(form):
    torch.manual_seed(0)
    matrix, inputs = torch.randn(48, 288), correlated_inputs(288)
    nearest, gptq = (
        (inputs @ (round_weight(matrix, WeightFormat(**form), factor).dequantize() - matrix).T).square().sum()
        for factor in (None, HessianFactor.from_hessian(inputs.T @ inputs, form.get("block")))
    )
    assert gptq < nearest / 2


def test_trying_several_steps_beats_the_one_that_clips_nothing(monkeypatch):
    torch.manual_seed(0)
    matrix, inputs, form = torch.randn(256, 288), correlated_inputs(288), WeightFormat(bits=4, block=16)

    def loss():
        rounded = round_weight(matrix, form, HessianFactor.from_hessian(inputs.T @ inputs, 16))
        return (inputs @ (rounded.dequantize() - matrix).T).square().sum()

    searched = loss()
    monkeypatch.setattr(rounding, "STEP_CHANGES", (0,))
    assert searched < 0.85 * loss()


def test_inputs_that_were_never_active_round_to_nearest():
    matrix, form = torch.randn(4, 32), WeightFormat(bits=8)
    silent = round_weight(matrix, form, HessianFactor.from_hessian(torch.zeros(32, 32)))
    assert torch.equal(silent.codes, round_weight(matrix, form).codes)


@pytest.mark.parametrize(("columns", "blocks"), [(128, 4), (96, 3), (48, None), (40, None)])
def test_a_width_that_the_block_does_not_divide_gets_a_legal_one(columns, blocks):
    weight = round_weight(torch.randn(3, columns), WeightFormat(bits=4, block=64))
    assert (None if weight.block_steps is None else weight.block_steps.shape[1]) == blocks


@given(st.floats(-1e4, 1e4), st.floats(0, 1e4))
def test_an_encoding_holds_its_range_and_an_exact_zero(low, length):
    encoding, values = Encoding.spanning(low, low + length), torch.tensor([low, 0.0, low + length])
    snapped = encoding.dequantize(encoding.quantize(values))
    assert snapped[1] == 0 and (snapped - values).abs().max() <= encoding.scale
    assert torch.equal(snapped, encoding.snap(values))
