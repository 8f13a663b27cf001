"""What a manifest keeps about compiling."""

from qexport.files.schema import Record


class CallCost(Record):
    microseconds: int = 0
    least_microseconds: int = 0
    most_microseconds: int = 0
    read_bytes: int = 0

    def plus(self, other: "CallCost") -> "CallCost":
        return CallCost(**{name: value + getattr(other, name) for name, value in self})


class Compilation(Record):
    qnn_ops: int
    compiler_seconds: float
    simulated: dict[str, CallCost] = {}  # by method; empty for a chip that QNN does not simulate
