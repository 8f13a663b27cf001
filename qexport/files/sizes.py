"""Sizes as users write them."""

import re
from decimal import Decimal
from typing import Any

UNITS = {"": 1, "b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "kib": 2**10, "mib": 2**20, "gib": 2**30}


def in_bytes(value: Any) -> int:
    """Stricter than pydantic's ByteSize, which takes `1,5GB` for one byte."""
    found = re.fullmatch(r"(\d{0,15}\.?\d{1,15})\s*([a-z]*)", str(value).strip().lower())
    if not found or found[2] not in UNITS:
        raise ValueError("write a size such as 120MB, 1.5GB or 512MiB")
    return int(Decimal(found[1]) * UNITS[found[2]])
