"""A file as its runner sees it, worked out from the shapes of its methods."""

from pydantic import Field

from qexport.files.schema import Record
from qexport.runners.records import Mode


class Layout(Record):
    mode: Mode
    context: int
    prefill: int | None
    kv_bits: int | None
    mask_rank: int  # 0 where the file builds its mask itself
    window_mask: bool
    oldest_runner: str
    newest_runner: str | None  # None if the latest release still reads it
    generic: bool = False
    # What its runner says of it, for reports in words.
    program: str = Field(exclude=True)
    kind: str = Field(exclude=True)
    android_obstacle: str | None = Field(None, exclude=True)
    needs_1_3_on_android: bool = Field(False, exclude=True)

    @property
    def runners(self) -> str:
        if self.newest_runner == self.oldest_runner:
            return f"{self.oldest_runner} only"
        return (
            f"{self.oldest_runner} to {self.newest_runner}" if self.newest_runner else f"{self.oldest_runner} and later"
        )
