"""A compiled file on QNN's x86 HTP emulator. A failed load kills the process, so this runs in workers only."""

import functools
from collections.abc import Mapping
from pathlib import Path

from executorch.runtime import Runtime
from torch import Tensor

from qexport.host.cores import on_one_core
from qexport.htp.call_shapes import Method
from qexport.htp.interface import Interface


class Emulator:
    def __init__(self, path: Path, interface: Interface) -> None:
        self._program, self.interface = Runtime.get().load_program(path), interface
        self._load = functools.cache(self._program.load_method)

    def __call__(self, method: Method, wires: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """One call, in real numbers."""
        signature = self.interface.signatures[method]
        arguments = signature.arguments(wires)
        with on_one_core():  # its threads take turns, and spin on whatever other cores they get
            outputs = self._load(method.name).execute(arguments)
        return signature.results(outputs, wires)
