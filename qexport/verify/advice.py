"""What to try when a quantized model is too far from float: a complete recipe, written to a file."""

import math
import shlex
from typing import Any, NamedTuple

from qexport.host.cache import Entry, digest
from qexport.models.wiring import layer_index
from qexport.quant_recipes.recipe import EIGHT_BITS, Override, Recipe, WeightFormat
from qexport.quant_recipes.socs import Soc
from qexport.quantized.model import Header

FILE = "better.yaml"
RAISED_SHARE = 1 / 3  # of the layers
NAMED_LAYERS = 3


class Advice(NamedTuple):
    text: str
    file: str | None


def advice(model: Header, recipe: Recipe, soc: Soc) -> Advice:
    layers = {index: model.sections[name] for name in model.sections if (index := layer_index(name)) is not None}
    worst = sorted(layers, key=lambda index: -layers[index].loss)
    losses = ", ".join(f"layers.{index} ({layers[index].loss:.1%})" for index in worst[:NAMED_LAYERS])
    lead = f"The layers that lose most are {losses}."
    narrow = [index for index in worst if 4 in layers[index].bits.values()]
    for change, fields in _changes(recipe, narrow[: math.ceil(RAISED_SHARE * len(layers))]):
        labels = {"name": f"{recipe.name}-better", "description": f"{recipe.name}, with {change}"}
        better = recipe.model_copy(update=fields | labels)
        if not better.obstacle(soc):
            file = _write(better)
            return Advice(f"{lead} Try --recipe {shlex.quote(file)}, which is this recipe with {change}.", file)
    return Advice(f"{lead} No recipe for this chip is closer. Try --calib with text like the evaluation's.", None)


def _changes(recipe: Recipe, narrow: list[int]) -> list[tuple[str, dict[str, Any]]]:
    """Those that apply, with the most likely cure first."""
    sixteen = WeightFormat(bits=16)
    raised = Override.of(EIGHT_BITS, narrow)
    wide = {"weights": sixteen, "overrides": (), "head": sixteen, "embedding_bits": 16}
    changes: list[tuple[bool, str, dict[str, Any]]] = [
        (bool(narrow), f"8 bits in layers {', '.join(raised.layers)}", {"overrides": (*recipe.overrides, raised)}),
        (recipe.embedding_bits == 4, "an 8-bit embedding", {"embedding_bits": 8}),
        (recipe.head.bits == 4, "an 8-bit head", {"head": EIGHT_BITS}),
        (recipe.kv_bits == 8, "a 16-bit cache", {"kv_bits": 16}),
        (any(form.bits < 16 for form in recipe.formats), "16-bit weights", wide),
        (not recipe.rotate or recipe.rounding != "gptq", "a rotation and GPTQ", {"rotate": True, "rounding": "gptq"}),
    ]
    return [(change, fields) for applies, change, fields in changes if applies]


def _write(recipe: Recipe) -> str:
    entry = Entry("advice", digest(recipe.model_dump()))
    with entry.lock, entry.writing(FILE) as path:
        path.write_text(recipe.as_file(), encoding="utf-8")
    return str(entry.folder / FILE)
