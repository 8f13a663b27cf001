"""A quantized model outlives changes to transformers' layers, or says that it cannot."""

import json
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import PreTrainedModel
from transformers.models.llama.modeling_llama import LlamaAttention

from qexport.errors import GateError, InputError
from qexport.inference.session import simulated_session
from qexport.quantized.graph import Call
from qexport.quantized.model import QuantizedModel
from qexport.upgrade import open_model

from support.pipeline import compile_file, drive, emulate, error, make_target, tiny

pytestmark = pytest.mark.xdist_group("lowering")
WITHOUT_GRAPHS = Path(__file__).parents[1] / "fixtures/bundle-format-1/quantized.safetensors"


def logits_of(path):
    return drive(simulated_session(open_model(path)), prompt=9, steps=0)


def add_ops(monkeypatch, change):
    """Ahead of attention, so that every later op of the layer gets another number."""
    original = LlamaAttention.forward
    monkeypatch.setattr(
        LlamaAttention, "forward", lambda self, hidden_states, **rest: original(self, change(hidden_states), **rest)
    )


@pytest.mark.slow
def test_ops_added_to_a_layer_change_nothing(monkeypatch, tmp_path):
    simulated, emulated = logits_of(tiny().path), drive(emulate(tiny(), tmp_path), 9, 1)
    add_ops(monkeypatch, lambda states: states * 2 * 0.5)
    assert torch.equal(logits_of(tiny().path), simulated)
    assert torch.equal(drive(emulate(QuantizedModel(tiny().path), tmp_path), 9, 1), emulated)


def test_a_file_without_graphs_outlives_a_neutral_op_and_refuses_any_other(monkeypatch):
    before = logits_of(WITHOUT_GRAPHS)
    add_ops(monkeypatch, lambda states: states * 1.0)
    assert torch.equal(logits_of(WITHOUT_GRAPHS), before)
    add_ops(monkeypatch, lambda states: states * 2 * 0.5)
    with pytest.raises(InputError, match="measured on other ops than the installed transformers"):
        logits_of(WITHOUT_GRAPHS)


@pytest.mark.parametrize("change", [lambda names: names.pop("mul.1"), lambda names: names.update(x=names["mul.1"])])
def test_encodings_that_do_not_fit_the_ops_are_never_passed_over(change, tmp_path):
    header = tiny().header.model_copy(deep=True)
    change(header.sections["layers.1"].encodings)
    model = QuantizedModel(tiny().path, header)
    with pytest.raises(GateError, match="encodings do not fit its ops"):
        drive(simulated_session(model))
    with pytest.raises(GateError, match="encodings do not fit its ops"):
        compile_file(model, make_target(model), tmp_path)


@pytest.mark.parametrize(
    ("change", "message"), [({"format_version": 99}, "has format 99"), ({"kv_bits": "many"}, "damaged")]
)
def test_a_header_that_cannot_be_read_is_refused(change, message, tmp_path):
    header = json.loads(safe_open(WITHOUT_GRAPHS, "pt").metadata()["qexport"]) | change
    save_file(load_file(WITHOUT_GRAPHS), tmp_path / "file", {"qexport": json.dumps(header)})
    with pytest.raises(InputError, match=message):
        open_model(tmp_path / "file")


@pytest.mark.parametrize("op", ["aten.from_file.default", "os.system", "aten.__class__.mro", "eval"])
def test_a_stored_graph_holds_only_arithmetic(op):
    graph, *_ = tiny().header.graphs.values()
    with pytest.raises(InputError, match="no arithmetic"):
        graph.model_copy(update={"calls": [Call(op=op, args=[])]}).module()


def test_simulating_and_lowering_build_no_model_of_transformers(monkeypatch, tmp_path):
    expected = logits_of(tiny().path)
    monkeypatch.setattr(PreTrainedModel, "__init__", None)
    monkeypatch.setattr(LlamaAttention, "__init__", None)
    model = QuantizedModel(tiny().path)
    assert torch.equal(drive(simulated_session(model), prompt=9, steps=0), expected)
    assert error(drive(emulate(model, tmp_path), prompt=9, steps=0), expected) < 0.02
