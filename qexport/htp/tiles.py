"""Lets the compiler cut shared weights into wide tiles.

By itself it cuts them into tiles of 64 output channels, and unshared ones into 256. Each tile is an op and a
transfer of its own, which is all that makes a decode step slower with shared weights.
"""

import ctypes
import itertools
from collections.abc import Collection
from contextlib import AbstractContextManager
from ctypes import c_char_p, c_int32, c_uint32, c_void_p
from typing import Any

from qexport.htp.qnn_hooks import Function, hook

TILE_CHANNELS = (64, 128, 256, 512, 1024, 2048)
# With a larger tile than this share of the on-chip memory, prefill cuts it again, and the two methods share nothing.
VTCM_SHARE = 4
# In a wider model, more channels gain a decode step nothing, and make prefill a sixth slower.
WIDE_MODEL, WIDE_MODEL_CHANNELS = 2048, 128
# From QnnGraph.h, QnnHtpGraph.h and QnnTypes.h. Qualcomm documents the option, but not its keys.
CUSTOM_CONFIG, FINALIZE_CONFIG, INT_32 = 0, 7, 0x32
KEY = b"weight_sharing_channel_tile_size"


class _Scalar(ctypes.Structure):
    _fields_ = [("dtype", c_uint32), ("padding", c_uint32), ("value", c_int32), ("unused", c_uint32)]


class _HtpConfig(ctypes.Structure):
    _fields_ = [("option", c_uint32), ("key", c_char_p), ("scalar", _Scalar)]


class _GraphConfig(ctypes.Structure):
    _fields_ = [("option", c_uint32), ("custom", ctypes.POINTER(_HtpConfig))]


def tile_channels(shapes: Collection[tuple[int, int]], vtcm_mb: int) -> int:
    """The most that suit matrices of all these outputs and inputs."""

    def fits(channels: int) -> bool:
        return all(min(channels, outputs) * inputs <= vtcm_mb * 2**20 // VTCM_SHARE for outputs, inputs in shapes)

    most = max(filter(fits, TILE_CHANNELS), default=TILE_CHANNELS[0])
    return min(most, WIDE_MODEL_CHANNELS) if min(inputs for _, inputs in shapes) > WIDE_MODEL else most


def tiles_of(channels: int) -> AbstractContextManager[None]:
    setting = _HtpConfig(FINALIZE_CONFIG, KEY, _Scalar(INT_32, 0, channels))
    config = _GraphConfig(CUSTOM_CONFIG, ctypes.pointer(setting))

    def create_graph(create: Function, context: Any, name: bytes, given: Any, handle: Any) -> int:
        others = list(itertools.takewhile(bool, given)) if given else []
        configs = (c_void_p * (len(others) + 2))(*others, ctypes.addressof(config), None)
        # A QNN that does not know the key compiles as it always did.
        return create(context, name, configs, handle) and create(context, name, given, handle)

    return hook("graphCreate", create_graph)
