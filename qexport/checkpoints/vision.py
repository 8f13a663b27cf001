"""What a config.json says about a model's image encoder, and how that model wants its pictures."""

import functools
import math
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PositiveInt, ValidationError

from qexport.errors import InputError
from qexport.files.schema import Record, Settings, problems
from qexport.files.yamlfile import read_table


class VisionFamily(Settings):
    runner: str  # qnn_multimodal_runner's decoder_model_version
    token: str  # what the chat template writes for a picture, and what stands for each of its rows
    opening: str
    closing: str
    processor_options: dict[str, bool]  # that make transformers' processor give one tile
    defaults: dict[str, Any]
    tower_defaults: dict[str, Any]


class _VisionTypes(Settings):
    families: dict[str, VisionFamily]
    lacking: dict[str, str]


@functools.cache
def _types() -> _VisionTypes:
    return _VisionTypes(**read_table(Path(__file__).with_name("vision.yaml")))


def has_exportable_encoder(raw: dict[str, Any]) -> bool:
    return str(raw.get("model_type")) in _types().families


def _side(size: Any) -> Any:
    """InternVL's configs give a height and a width."""
    return size[0] if isinstance(size, list | tuple) and len(size) == 2 and size[0] == size[1] else size


class Vision(Record):
    model_type: str  # of the whole model
    side: Annotated[PositiveInt, BeforeValidator(_side)]  # of the square picture, in pixels
    patch: Annotated[PositiveInt, BeforeValidator(_side)]
    layers: PositiveInt
    width: PositiveInt
    mlp_width: PositiveInt
    heads: PositiveInt
    shuffle: PositiveInt  # so many patches, squared, make one row

    @property
    def family(self) -> VisionFamily:
        return _types().families[self.model_type]

    @property
    def patches(self) -> int:
        return (self.side // self.patch) ** 2

    @property
    def rows(self) -> int:
        """That a picture gives the decoder. Each takes a token's place."""
        return self.patches // self.shuffle**2

    @property
    def layer_weights(self) -> int:
        return self.width * (4 * self.width + 2 * self.mlp_width)

    def weights(self, decoder_width: int) -> int:
        ends = self.width * (3 * self.patch**2 + self.shuffle**2 * decoder_width)
        return self.layers * self.layer_weights + ends


class PictureFormat(Record):
    """From a picture to the encoder's input: (value * rescale - mean) / std, for red, green and blue."""

    side: int
    resample: Literal["nearest", "lanczos", "bilinear", "bicubic", "box", "hamming"]
    rescale: float
    mean: tuple[float, float, float]
    std: tuple[Annotated[float, Field(gt=0)], ...] = Field(min_length=3, max_length=3)


def read_vision(raw: dict[str, Any], model: str) -> Vision:
    model_type, types = str(raw.get("model_type")), _types()
    if model_type not in types.families:
        reason = types.lacking.get(model_type, "it has no image encoder")
        raise InputError(
            f"{model} ({model_type}) cannot be exported with --images: {reason}. Drop --images for its text model, "
            f"or use a model of the type {' or '.join(types.families)}.",
            key="images",
        )
    family = types.families[model_type]
    whole, tower = family.defaults | raw, family.tower_defaults | (raw.get("vision_config") or {})
    names = {"side": "image_size", "patch": "patch_size", "layers": "num_hidden_layers", "width": "hidden_size"}
    names |= {"mlp_width": "intermediate_size", "heads": "num_attention_heads"}
    ratio = whole.get("downsample_ratio")
    try:
        shuffle = 1 / ratio if isinstance(ratio, float) and ratio else whole.get("scale_factor")
        vision = Vision(model_type=model_type, shuffle=shuffle, **{name: tower[key] for name, key in names.items()})
    except ValidationError as error:
        raise InputError(f"{model} has a vision_config that cannot be read: {next(problems(error))[1]}") from error
    usual = whole.get("vision_feature_layer", -1) == -1 and whole.get("vision_feature_select_strategy") != "full"
    if not usual or tower.get("num_channels", 3) != 3 or math.remainder(vision.side, vision.patch * vision.shuffle):
        raise InputError(
            f"{model} cannot be exported with --images: qexport takes the last layer's patches of a colour picture "
            "whose side is a multiple of the merged patches. Drop --images.",
            key="images",
        )
    return vision
