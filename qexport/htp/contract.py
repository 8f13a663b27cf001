"""Checks a finished file against the runner's contract, which the runner itself takes on trust."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import executorch.backends.qualcomm.python.PyQnnManagerAdaptor as adaptor
from executorch.exir import schema
from executorch.exir.tensor import scalar_type_enum

from qexport.errors import GateError
from qexport.htp.builder import MUTABLE
from qexport.htp.interface import Interface
from qexport.htp.signature import Port, Signature
from qexport.htp.stored_program import StoredProgram
from qexport.models.wiring import MASK


@contextmanager
def opened_context(context: bytes, options: bytes) -> Iterator[Any]:
    """A manager that describes a compiled context without loading it, so it works for shared weights too."""
    manager = adaptor.QnnManager(options, context)
    try:
        if manager.InitBackend().value or manager.InitContextCache().value:
            raise GateError("QNN cannot read the compiled context: it is damaged, or from a newer QNN than this one.")
        yield manager
    finally:
        manager.Destroy()


class _BrokenRuleError(Exception):
    pass


def _require(holds: bool, rule: str) -> None:
    if not holds:
        raise _BrokenRuleError(rule)


def check_contract(path: Path, interface: Interface, shards: int) -> None:
    try:
        _check_program(StoredProgram(path), interface, shards)
    except _BrokenRuleError as rule:
        raise GateError(f"{interface.file_name} breaks the runner's contract: {rule}.") from None


def _check_program(program: StoredProgram, interface: Interface, shards: int) -> None:
    plans = program.methods
    for name, expected in interface.constants.items():
        _require(name in plans and _returned(plans[name]) == _as_list(expected), f"{name} must return {expected}")
    has_mask = any(MASK in section.inputs for section in interface.model.wiring.sections.values())
    _require(not has_mask or interface.model.mask.zero_point == 65535, "a mask value of 65535 must decode to zero")
    for method, signature in interface.signatures.items():
        _require(method.name in plans, f"the method {method.name} is missing")
        _check_method(program, plans[method.name], signature, shards, interface.plans_io)


def _returned(plan: Any) -> list[Any]:
    return [value for index in plan.outputs for value in vars(plan.values[index].val).values()]


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _check_method(program: StoredProgram, plan: Any, signature: Signature, shards: int, planned: bool) -> None:
    bound, ports = [*plan.inputs, *plan.outputs], signature.inputs + signature.outputs
    _require(len(bound) == len(ports), f"{plan.name} must have {len(ports)} inputs and outputs, not {len(bound)}")
    for index, port in zip(bound, ports, strict=True):
        tensor = plan.values[index].val
        fits = tuple(tensor.sizes) == port.shape and tensor.scalar_type == scalar_type_enum(port.dtype)
        _require(fits, f"{port.name} of {plan.name} must be {port.dtype} {list(port.shape)}")
        must = "must" if planned else "must not"
        _require(
            planned == (tensor.allocation_info is not None), f"{port.name} of {plan.name} {must} be memory-planned"
        )

    calls = [instruction.instr_args for chain in plan.chains for instruction in chain.instructions]
    delegated = len(calls) == shards and all(isinstance(call, schema.DelegateCall) for call in calls)
    _require(delegated, f"{plan.name} must be {shards} QNN calls and nothing else")
    port_at = dict(zip(bound, ports, strict=True))
    for call in calls:
        delegate = plan.delegates[call.delegate_index]
        tensors = _tensors(program.context(delegate), delegate, plan.name)
        for index, (name, encodings) in zip(call.args, tensors, strict=True):
            if index in port_at:  # the others are shard boundaries
                _check_port(port_at[index], name, encodings, plan.name)


def _tensors(context: bytes, delegate: Any, method: str) -> list[tuple[str, list[Any]]]:
    """A graph's inputs and outputs as QNN reports them, in the order in which it binds them."""
    with opened_context(context, delegate.compile_specs[0].value) as manager:
        manager.AllocateTensor(method)
        tensors = [*manager.GetGraphInputs(method), *manager.GetGraphOutputs(method)]
        bound = (tensor for tensor in tensors if MUTABLE not in tensor.GetName())
        return [(tensor.GetName(), tensor.GetEncodings().data.tolist()) for tensor in bound]


def _check_port(port: Port, name: str, encodings: list[Any], method: str) -> None:
    _require(name.endswith(f"_{port.name}"), f"{method} binds {name} where the runner has {port.name}")
    if port.encoding:
        ((scale, offset),) = encodings
        same = math.isclose(scale, port.encoding.scale, rel_tol=1e-6) and -offset == port.encoding.zero_point
        _require(same, f"{port.name} of {method} must have the encoding that every other method gives it")
