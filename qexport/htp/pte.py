"""What a `.pte` says about itself, read in place without torch or QNN.

Field numbers follow ExecuTorch's program.fbs and qc_compiler_spec.fbs, to which fields are only ever appended.
"""

import mmap
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from qexport.errors import InputError
from qexport.htp.flatbuffer import Buffer, DamagedError, Table
from qexport.quant_recipes.socs import all_socs

QNN_HTP = "QNN HTP"
QNN_BACKENDS = {1: "QNN GPU", 2: QNN_HTP, 3: "QNN DSP", 4: "QNN LPAI"}
SCALAR_BITS = {0: 8, 1: 8, 2: 16, 3: 32, 4: 64, 5: 16, 6: 32, 15: 16, 22: 16, 27: 16}
INT_VALUE, DOUBLE_VALUE, TENSOR_VALUE, INLINE_DATA = 2, 4, 5, 0
MAX_SPEC_BYTES = 64 * 1024
VERSION_WITHIN_BYTES = 32 * 1024 * 1024  # the compiler's version follows a context's list of tensors
OTHER_FORMATS = {
    b"GGUF": "a GGUF model",
    b"PK\x03\x04": "a zip archive, such as a PyTorch checkpoint",
    b"version https://git-lfs": "a Git LFS pointer",
    b"\x7fELF": "a program or library",
}


@dataclass(frozen=True)
class TensorType:
    shape: tuple[int, ...]
    bits: int | None


@dataclass(frozen=True)
class QnnOptions:
    soc: str
    htp: int
    vtcm_mb: int
    weight_sharing: bool


@dataclass(frozen=True)
class Delegate:
    backend: str
    data: range  # its place in the file
    options: QnnOptions | None  # on the HTP only


@dataclass(frozen=True)
class MethodTypes:
    inputs: list[TensorType]
    outputs: list[TensorType]
    delegates: list[Delegate]
    cpu_operators: list[str]


@dataclass(frozen=True)
class Program:
    file_bytes: int
    description_bytes: int
    constant_bytes: int  # tensors that lie outside any delegate's data
    methods: dict[str, MethodTypes]
    qnn_version: str | None
    numbers: dict[str, float]  # what its constant methods return


def read_program(path: Path) -> Program:
    try:
        if path.exists() and not path.is_file():  # opening a pipe would wait for ever
            raise InputError(f"{path} is not a regular file. Give a .pte file or a bundle's folder.")
        with path.open("rb") as file:
            _check_identifier(path, file.read(32))
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                return _program(Buffer(content))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Give a .pte file or a bundle's folder.") from error
    except DamagedError as error:
        raise InputError(f"{path} is a truncated or damaged .pte: {error}. Copy or export it again.") from error


def _check_identifier(path: Path, start: bytes) -> None:
    if start[4:8] != b"ET12":
        kinds = (kind for magic, kind in OTHER_FORMATS.items() if start.startswith(magic))
        kind = next(kinds, "without ExecuTorch's identifier ET12" if start else "empty")
        raise InputError(f"{path} is not a .pte file: it is {kind}. Give the model.pte that an export wrote.")


def _program(buffer: Buffer) -> Program:
    root = buffer.table(0)
    # The extended header says where the description ends and where the segments after it start.
    extended = buffer.content[8:12] == b"eh00"
    description = buffer.span(0, buffer.number("Q", 16) if extended else len(buffer.content))
    base = buffer.number("Q", 24) if extended else 0
    segments = [buffer.span(base + item.number(0, "Q"), item.number(1, "Q")) for item in root.tables(4)]
    methods = {plan.text(0): _method(plan, root, segments) for plan in root.tables(1)}
    if not methods:
        raise DamagedError("it has no methods")

    delegates = [delegate for method in methods.values() for delegate in method.delegates]
    delegated = {delegate.data for delegate in delegates}
    inline_constants = sum(len(item.vector(0)) for item in root.tables(2))
    inline_delegated = sum(map(len, delegated - set(segments)))
    context = next((delegate.data for delegate in delegates if delegate.backend.startswith("QNN")), range(0))
    return Program(
        file_bytes=len(buffer.content),
        description_bytes=max(0, len(description) - inline_constants - inline_delegated),
        constant_bytes=inline_constants + sum(map(len, set(segments) - delegated)),
        methods=methods,
        qnn_version=_compiler_version(buffer, context[:VERSION_WITHIN_BYTES]),
        numbers=dict(_numbers(root)),
    )


def _numbers(root: Table) -> Iterator[tuple[str, float]]:
    for plan in root.tables(1):
        if not plan.integers(3) and len(outputs := plan.integers(4)) == 1:
            value = plan.element(2, outputs[0])
            if value.number(0, "B") == DOUBLE_VALUE:
                yield plan.text(0), value.table(1).double(0)
            elif value.number(0, "B") == INT_VALUE:
                yield plan.text(0), value.table(1).number(0, "q")


def _compiler_version(buffer: Buffer, context: range) -> str | None:
    found = re.compile(rb"v(\d\.\d{1,3}\.\d{1,3})\.\d{12}").search(buffer.content, context.start, context.stop)
    return found[1].decode() if found else None


def _method(plan: Table, root: Table, segments: list[range]) -> MethodTypes:
    return MethodTypes(
        inputs=_tensors(plan, plan.integers(3)),
        outputs=_tensors(plan, plan.integers(4)),
        delegates=[_delegate(delegate, root, segments) for delegate in plan.tables(7)],
        cpu_operators=[operator.text(0) for operator in plan.tables(6)],
    )


def _tensors(plan: Table, indices: list[int]) -> list[TensorType]:
    values = (plan.element(2, index) for index in indices)
    tensors = (value.table(1) for value in values if value.number(0, "B") == TENSOR_VALUE)
    return [TensorType(tuple(tensor.integers(2)), SCALAR_BITS.get(tensor.number(0, "b"))) for tensor in tensors]


def _delegate(delegate: Table, root: Table, segments: list[range]) -> Delegate:
    name, reference = delegate.text(0), delegate.table(1)
    index = reference.number(1, "I")
    if reference.number(0, "b") == INLINE_DATA:
        data = root.element(3, index).vector(0)
    elif index < len(segments):
        data = segments[index]
    else:
        raise DamagedError(f"it refers to segment {index} of {len(segments)}")
    if name != "QnnBackend":
        return Delegate("XNNPACK" if name == "XnnpackBackend" else name, data, None)

    spec = Buffer(delegate.element(2, 0).data(1, MAX_SPEC_BYTES)).table(0)
    soc, backend = spec.table(0), spec.table(1)
    name = QNN_BACKENDS.get(backend.number(0, "i"), "QNN")
    if name != QNN_HTP:
        return Delegate(name, data, None)
    model, htp = soc.number(0, "i"), soc.table(1)
    options = QnnOptions(
        soc=next((soc.name for soc in all_socs().values() if soc.qnn_id == model), f"SoC number {model}"),
        htp=htp.number(0, "i"),
        vtcm_mb=htp.number(1, "I"),
        weight_sharing=bool(backend.table(1).number(8, "B")),
    )
    return Delegate(name, data, options)
