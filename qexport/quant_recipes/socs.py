"""The chips that qexport compiles for."""

import functools
import re
from pathlib import Path

from qexport.errors import InputError
from qexport.files.schema import Record
from qexport.files.yamlfile import read_table

# The first HTP version with each feature, as ExecuTorch's Qualcomm backend documents them.
BLOCK_WEIGHTS_FROM = 69
MATMUL_16_BIT_FROM = 73
WEIGHT_SHARING_FROM = 73
# After a part number, as in SM8650-AC or SM8750-3-AB. Bins differ in clocks and CPU cores, and have the same HTP.
SPEED_BIN = re.compile(r"(-[0-9a-z])?-a[a-z]$")


class Soc(Record):
    name: str
    htp: int
    vtcm_mb: int
    default_recipe: str
    qnn_id: int
    graph_mib: int
    variants: tuple[str, ...] = ()
    sold_as: tuple[str, ...] = ()

    @property
    def kv_bits(self) -> int:
        """The default, and the widest, cache."""
        return 16 if self.htp >= MATMUL_16_BIT_FROM else 8

    @property
    def shares_weights(self) -> bool:
        return self.htp >= WEIGHT_SHARING_FROM


@functools.cache
def all_socs() -> dict[str, Soc]:
    return {
        name: Soc(name=name, htp=htp, default_recipe=row["default_recipe"], **facts)
        for htp, row in read_table(Path(__file__).with_name("socs.yaml")).items()
        for name, facts in row["socs"].items()
    }


def known_soc(name: str) -> Soc | None:
    """The chip that the table lists under this part number or variant, in any speed bin, or this marketing name."""
    part = SPEED_BIN.sub("", _plain(name))
    for soc in all_socs().values():
        if part in map(_plain, (soc.name, *soc.variants)) or _plain(name) in map(_plain, soc.sold_as):
            return soc
    return None


def find_soc(name: str) -> Soc:
    soc = known_soc(name)
    if soc is None:
        # No "did you mean": chips whose names differ by a digit have different NPUs.
        raise InputError(
            f"The SoC {name!r} is unknown. `qexport socs` lists every name that is accepted. If this is what "
            "`adb shell getprop ro.soc.model` prints, qexport does not support the chip: a similar name is no guide.",
            key="soc",
        )
    return soc


def _plain(name: str) -> str:
    return re.sub(r"[\s®™]", "", name).lower().removeprefix("qualcomm")
