"""QNN's own cycle simulation of each graph that it compiles. It has one for automotive chips only.

QnnGraph_finalize reports it to a profile handle, and ExecuTorch passes none.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import POINTER, byref, c_char_p, c_uint32, c_uint64, c_void_p
from typing import Any

from qexport.htp.qnn_hooks import Function, hook, qnn_function
from qexport.htp.records import CallCost

BASIC_PROFILE = 1
# From QnnHtpProfile.h.
EVENTS = {2019: "microseconds", 2020: "least_microseconds", 2021: "most_microseconds", 2011: "read_bytes"}


class _Event(ctypes.Structure):
    _fields_ = [("type", c_uint32), ("value", c_uint64), ("identifier", c_char_p), ("unit", c_uint32)]


@contextmanager
def watching_compiler() -> Iterator[dict[str, CallCost]]:
    """Yield a dictionary that gets each method's cost. It stays empty for other chips."""
    costs, backend, methods = dict[str, CallCost](), c_void_p(), {}

    def create_backend(create: Function, logger: Any, config: Any, handle: Any) -> int:
        status = create(logger, config, handle)
        backend.value = handle[0]
        return status

    def create_graph(create: Function, context: Any, name: bytes, config: Any, handle: Any) -> int:
        status = create(context, name, config, handle)
        methods[handle[0]] = name.decode()
        return status

    def finalize_graph(finalize: Function, graph: Any, given: Any, signal: Any) -> int:
        profile = c_void_p(given)
        if not profile and qnn_function("profileCreate")(backend, BASIC_PROFILE, byref(profile)):
            return finalize(graph, None, signal)
        status = finalize(graph, profile, signal)
        figures = dict(_figures("profileGetEvents", profile))
        if figures.get("microseconds"):
            costs[methods[graph]] = CallCost(**figures)
        return status

    with (
        hook("backendCreate", create_backend),
        hook("graphCreate", create_graph),
        hook("graphFinalize", finalize_graph),
    ):
        yield costs


def _figures(lister: str, owner: Any) -> Iterator[tuple[str, int]]:
    events, count = POINTER(c_void_p)(), c_uint32()
    qnn_function(lister)(owner, byref(events), byref(count))
    for handle in events[: count.value]:
        event = _Event()
        qnn_function("profileGetEventData")(handle, byref(event))
        if event.type in EVENTS:
            yield EVENTS[event.type], event.value
        yield from _figures("profileGetSubEvents", handle)
