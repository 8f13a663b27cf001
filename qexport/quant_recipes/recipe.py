"""A recipe: how many bits each tensor gets, and how it is rounded."""

import functools
import itertools
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import BeforeValidator, Field, ValidationError, model_validator

from qexport.errors import InputError
from qexport.files.paths import user_path
from qexport.files.schema import AnyCase, Settings, one_of, problems
from qexport.files.yamlfile import read_table, read_yaml
from qexport.quant_recipes.socs import BLOCK_WEIGHTS_FROM, MATMUL_16_BIT_FROM, Soc

FORMAT_VERSION = 1
BLOCKS = (16, 32, 64, 128)
# QNN 2.51 compiles larger blocks, but its emulator then crashes at input counts that follow no known rule: 448, 512,
# 576, 832 and 896 with blocks of 64, and 1024 with 128. Such a file cannot be verified.
LARGEST_BLOCK = 32
# Seen on the emulator for V69 to V81: QNN 2.51 miscompiles block weights with other input counts, such as 48 or 80.
BLOCK_INPUTS_MULTIPLE = 32
HEAD = "lm_head"
GATES = ("strength_proj", "decay_proj")  # of a delta rule: a row for each head, whose errors add up over time
AUTO = "auto"  # in place of a recipe's name: measure the model, and choose the formats
BALANCED = "16a4w_block"  # asked for by name, its formats only set the size and the speed of a measured mix
LAYER_RANGE = re.compile(r"(\d{1,4})(?:\s*-\s*(\d{1,4}))?|last\s+(\d{1,4})")

Role = Literal["q_proj", "k_proj", "v_proj", "z_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
ProjectionName = Annotated[Role, AnyCase]
AsList = BeforeValidator(lambda value: value.split(",") if isinstance(value, str) else value)


class WeightFormat(Settings):
    bits: Annotated[int, one_of(4, 8, 16)]
    block: Annotated[int, one_of(*BLOCKS)] | None = None  # None: one scale for each output channel

    @model_validator(mode="after")
    def _blocks_are_4_bit(self) -> Self:
        if self.block and self.bits != 4:
            raise ValueError("the HTP has blocks for 4-bit weights only; remove `block`")
        return self

    def fitted(self, columns: int) -> "WeightFormat":
        """The nearest format that suits `columns`: the largest usable block up to its own, if any."""
        if self.bits == 4 and columns % 2:  # two codes share a byte
            return WeightFormat(bits=8)
        if columns % BLOCK_INPUTS_MULTIPLE:
            return WeightFormat(bits=self.bits)
        return WeightFormat(bits=self.bits, block=self.block and min(self.block, LARGEST_BLOCK))

    def __str__(self) -> str:
        return f"{self.bits}-bit " + (f"in blocks of {self.block}" if self.block else "per channel")


EIGHT_BITS = WeightFormat(bits=8)


class Override(WeightFormat):
    projections: Annotated[tuple[ProjectionName, ...], AsList] = ()  # empty: all of them
    layers: Annotated[tuple[Annotated[str, AnyCase], ...], AsList] = ()  # each "3", "0-3" or "last 2"; empty: all

    @model_validator(mode="after")
    def _ranges_parse(self) -> Self:
        for text in self.layers:
            found = LAYER_RANGE.fullmatch(text)
            if not found or (found[2] and int(found[2]) < int(found[1])):
                raise ValueError(f"{text!r} is no range of layers; write 3, 0-3 or `last 2`")
        return self

    @classmethod
    def of(cls, form: WeightFormat, layers: Iterable[int], *projections: str) -> Self:
        runs = ([layer for _, layer in run] for _, run in itertools.groupby(enumerate(sorted(layers)), _offset))
        ranges = [f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs]
        return cls.model_validate(dict(form) | {"projections": projections, "layers": ranges})

    def covers(self, projection: str, layer: int, depth: int) -> bool:
        if self.projections and projection not in self.projections:
            return False
        return not self.layers or any(layer in _layer_range(text, depth) for text in self.layers)


def _offset(place_and_layer: tuple[int, int]) -> int:
    """The same for all layers of an unbroken run."""
    return place_and_layer[1] - place_and_layer[0]


def _layer_range(text: str, depth: int) -> range:
    found = LAYER_RANGE.fullmatch(text)
    assert found
    first, last, from_end = found.groups()
    return range(depth - int(from_end), depth) if from_end else range(int(first), int(last or first) + 1)


class Recipe(Settings):
    format_version: Annotated[int, Field(ge=1)] = FORMAT_VERSION
    name: str
    description: str = ""
    weights: WeightFormat
    overrides: tuple[Override, ...] = ()  # the last one that covers a projection wins
    head: WeightFormat = WeightFormat(bits=8)
    embedding_bits: Annotated[int, one_of(4, 6, 8, 16)] = 8
    rounding: Annotated[Literal["gptq", "nearest"], AnyCase] = "gptq"
    rotate: bool = True
    # For these three, None leaves the choice to calibration (r3) or to the chip.
    r3: bool | None = None
    kv_bits: Annotated[int, one_of(8, 16)] | None = None
    weight_sharing: bool | None = None

    @property
    def formats(self) -> list[WeightFormat]:
        return [self.weights, self.head, *self.overrides]

    @property
    def summary(self) -> str:
        parts = [str(self.weights)]
        for item in self.overrides:
            layers = f" in layers {', '.join(item.layers)}" if item.layers else ""
            parts.append(f"{', '.join(item.projections) or 'everything'}{layers} {item}")
        embedding = [] if self.embedding_bits == 8 else [f"embedding {self.embedding_bits}-bit"]
        return "; ".join([*parts, f"head {self.head}", *embedding])

    def as_file(self) -> str:
        """The text of a recipe file that needs no base."""
        fields = self.model_dump(mode="json", exclude_none=True)
        fields["overrides"] = [{key: value for key, value in item.items() if value} for item in fields["overrides"]]
        return yaml.safe_dump(fields, sort_keys=False, default_flow_style=None, width=120)

    def format_of(self, projection: str, layer: int, depth: int) -> WeightFormat:
        """The format that the recipe asks for; `fitted` adapts it to the tensor's width."""
        if projection == HEAD:
            return self.head
        if projection in GATES:
            return WeightFormat(bits=max(8, self.weights.bits))
        return next((item for item in self.overrides[::-1] if item.covers(projection, layer, depth)), self.weights)

    def table_bits(self, width: int) -> int:
        """Of an embedding. Packed codes must fill a row's bytes."""
        return 8 if self.embedding_bits * width % 8 else self.embedding_bits

    def obstacle(self, soc: Soc) -> str | None:
        """Why the chip cannot run this recipe, if it cannot."""
        needs = [
            ("block weights", BLOCK_WEIGHTS_FROM, any(item.block for item in self.formats)),
            ("16-bit weights", MATMUL_16_BIT_FROM, any(item.bits == 16 for item in self.formats)),
            ("16-bit keys and values", MATMUL_16_BIT_FROM, self.kv_bits == 16),
        ]
        return next(
            (f"{what} need HTP V{since} or later" for what, since, used in needs if used and soc.htp < since), None
        )


@functools.cache
def built_in_recipes() -> dict[str, Recipe]:
    return {row["name"]: Recipe(**row) for row in read_table(Path(__file__).with_name("recipes.yaml"))}


def is_auto(name: object) -> bool:
    return isinstance(name, str) and name.strip().lower() == AUTO


def is_balanced(name: str) -> bool:
    return name.strip().lower() == BALANCED


def find_recipe(name_or_path: str) -> Recipe:
    """For `auto`, what the mix is made from."""
    if is_auto(name_or_path):
        return Recipe(name=AUTO, description="formats chosen by their measured cost", weights=WeightFormat(bits=8))
    if recipe := built_in_recipes().get(name_or_path.strip().lower()):
        return recipe
    path = user_path(name_or_path)
    if not os.path.exists(path):  # noqa: PTH110  (Path.exists raises for a name that is too long)
        raise InputError(
            f"The recipe {name_or_path!r} is neither a file nor built in. "
            f"Choose from: {', '.join(built_in_recipes())}, {AUTO}."
        )
    return read_recipe(path)


def read_recipe(path: Path) -> Recipe:
    document = read_yaml(path, "recipe file")
    if not isinstance(document.data, dict):
        raise InputError(f"{path}: a recipe file holds keys such as `base: 16a4w_block` or `weights: {{bits: 8}}`.")
    fields: dict[str, Any] = {"name": path.stem} | document.data
    version = str(fields.get("format_version", FORMAT_VERSION))
    if version.isdecimal() and float(version) > FORMAT_VERSION:
        raise InputError(f"{path} has format {version}; this qexport reads up to {FORMAT_VERSION}. Upgrade qexport.")
    if base := fields.pop("base", None):
        inherited = built_in_recipes().get(str(base).strip().lower())
        if inherited is None:
            raise InputError(
                f"{document.where(('base',))}: the base {base!r} is unknown. "
                f"Choose from: {', '.join(built_in_recipes())}."
            )
        fields = inherited.model_dump(exclude={"description"}) | fields
    try:
        return Recipe.model_validate(fields)
    except ValidationError as error:
        raise InputError("\n".join(f"{document.where(place)}: {text}" for place, text in problems(error))) from error
