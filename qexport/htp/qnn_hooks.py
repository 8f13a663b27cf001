"""Reaches the parts of QNN's C interface that ExecuTorch does not, through its table of functions."""

import ctypes
import mmap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import POINTER, byref, c_char_p, c_uint32, c_uint64, c_void_p
from functools import partial
from typing import Any

from qexport.host import sdk

# From QnnInterface.h: where the table starts in a provider, and each function's place in it and arguments.
TABLE_OFFSET, TABLE_LENGTH = 40, 33
FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "backendCreate": (1, c_void_p, c_void_p, POINTER(c_void_p)),
    "graphCreate": (15, c_void_p, c_char_p, POINTER(c_void_p), POINTER(c_void_p)),
    "graphFinalize": (19, c_void_p, c_void_p, c_void_p),
    "profileCreate": (28, c_void_p, c_uint32, c_void_p),
    "profileGetEvents": (30, c_void_p, c_void_p, c_void_p),
    "profileGetSubEvents": (31, c_void_p, c_void_p, c_void_p),
    "profileGetEventData": (32, c_void_p, c_void_p),
}
Function = Callable[..., int]  # returns 0 for success


def qnn_function(name: str) -> Function:
    function: Function = _prototype(name)(_table()[FUNCTIONS[name][0]])
    return function


@contextmanager
def hook(name: str, replacement: Function) -> Iterator[None]:
    """`replacement` is called in the function's place, with that function as its first argument."""
    table, place = _table(), FUNCTIONS[name][0]
    before, callback = table[place], _prototype(name)(partial(replacement, qnn_function(name)))
    table[place] = ctypes.cast(callback, c_void_p)
    try:
        yield
    finally:
        table[place] = before


def _prototype(name: str) -> Any:
    return ctypes.CFUNCTYPE(c_uint64, *FUNCTIONS[name][1:])


def _table() -> Any:
    providers, count = POINTER(c_void_p)(), c_uint32()
    ctypes.CDLL(str(sdk.library_folder() / "libQnnHtp.so")).QnnInterface_getProviders(byref(providers), byref(count))
    table = (c_void_p * TABLE_LENGTH).from_address(providers[0] + TABLE_OFFSET)
    lead = ctypes.addressof(table) % mmap.PAGESIZE
    page, length = c_void_p(ctypes.addressof(table) - lead), ctypes.c_size_t(lead + ctypes.sizeof(table))
    ctypes.CDLL(None).mprotect(page, length, mmap.PROT_READ | mmap.PROT_WRITE)
    return table
