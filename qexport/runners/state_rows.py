"""Where a layer's state lies in a cache that can only append a row of keys and a row of values for each token.

Together these two are one flat row: [delta keys | losses | history | padding | updates]. Its first half is the
runner's keys and its second the values, so the delta rule finds its keys transposed and its updates as they are.
"""

from typing import NamedTuple

from qexport.checkpoints.architecture import Architecture
from qexport.checkpoints.layer_shapes import LayerShape

CHANNELS = 32  # of one of the HTP's tiles


class StateRows(NamedTuple):
    """How many values each part has."""

    cache_heads: int  # the runner takes one number for all layers
    history: int
    delta_keys: int = 0
    losses: int = 0
    updates: int = 0

    @property
    def head_size(self) -> int:
        front = self.delta_keys + self.losses
        half = max(front, self.updates, -(-(front + self.history + self.updates) // 2))
        return -(-half // (self.cache_heads * CHANNELS)) * CHANNELS

    @property
    def width(self) -> int:
        return 2 * self.cache_heads * self.head_size

    @property
    def places(self) -> dict[str, range]:
        """By the kind of state, in the row's order."""
        front = self.delta_keys + self.losses
        places = {
            "delta_keys": range(self.delta_keys),
            "losses": range(self.delta_keys, front),
            "history": range(front, front + self.history),
            "updates": range(self.width - self.updates, self.width),
        }
        return {kind: place for kind, place in places.items() if place}


def rows_of(model: Architecture, shape: LayerShape) -> StateRows:
    delta = shape.delta
    writes = (delta.heads * delta.key_size, delta.heads, delta.heads * delta.value_size) if delta else ()
    return StateRows(model.kv_heads, model.width, *writes)


def has_rows_of_other_size(model: Architecture) -> bool:
    return any(not shape.attends and rows_of(model, shape).head_size != model.head_size for shape in model.layer_shapes)
