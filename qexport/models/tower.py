"""A transformers image encoder cut into static sections: the patches, each layer, and the projector as its head."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from qexport.checkpoints.vision import Vision
from qexport.models.attention import split_heads
from qexport.models.htp_modules import Projection, use_htp_modules
from qexport.models.wiring import PATCHES, PIXELS, ROWS, Section, Wiring, hidden_after, layer_name

IMPLEMENTATION = "qexport_tower"


def _attend(module: Any, query: Tensor, keys: Tensor, values: Tensor, mask: None, scaling: float, **kwargs: Any) -> Any:
    """A head at a time, and every patch to every other."""
    heads = zip(split_heads(query * scaling), split_heads(keys.transpose(2, 3)), split_heads(values), strict=True)
    return torch.cat([(query @ keys).softmax(-1) @ values for query, keys, values in heads], -1), None


AttentionInterface.register(IMPLEMENTATION, _attend)


class CentredNorm(nn.Module):
    """A layer norm in ops that every HTP has. QNN's own needs V73 for a 16-bit gain."""

    def __init__(self, original: nn.LayerNorm) -> None:
        super().__init__()
        self.weight, self.bias, self.eps = nn.Buffer(original.weight.data), nn.Buffer(original.bias.data), original.eps

    def forward(self, states: Tensor) -> Tensor:
        centred = states - states.mean(-1, keepdim=True)
        return torch.rms_norm(centred, self.weight.shape, self.weight, self.eps) + self.bias


class Patches(nn.Module):
    """The tower's first convolution as a projection of each patch, plus all that no pixel changes."""

    def __init__(self, convolution: Tensor, blank: Tensor, patches: int) -> None:
        """`blank` is what the tower makes of zeros: its bias and positions, after the class token if it has one."""
        super().__init__()
        self.patch = convolution.shape[-1]
        self.projection = Projection(convolution.permute(0, 3, 1, 2).flatten(1))
        self.offsets, self.leading = nn.Buffer(blank.clone()), blank.shape[1] - patches
        if self.leading:
            self.is_patch = nn.Buffer((torch.arange(blank.shape[1]) >= self.leading).float().view(1, -1, 1))

    def forward(self, hidden: Tensor) -> tuple[Tensor]:
        _, channels, side, _ = hidden.shape
        # The HTP has four axes at most, so the columns stay together while the rows are cut.
        strips = hidden.reshape(channels, side // self.patch, self.patch, side).permute(1, 3, 0, 2)
        embedded = self.projection(strips.reshape(1, -1, channels * self.patch**2))
        if self.leading:  # QNN rejects a join with a constant, so a zeroed patch keeps the class token's place
            embedded = torch.cat([embedded[:, : self.leading], embedded], 1) * self.is_patch
        return (embedded + self.offsets,)


class TowerLayer(nn.Module):
    def __init__(self, layer: nn.Module, arguments: tuple[None, ...]) -> None:
        super().__init__()
        self.layer, self.arguments = layer, arguments

    def forward(self, hidden: Tensor) -> tuple[Tensor]:
        return (self.layer(hidden, *self.arguments),)


class Projector(nn.Module):
    """From the last layer's patches to rows of the decoder's width."""

    def __init__(self, norm: nn.Module, shuffle: Callable[[Tensor], Tensor], projection: nn.Module) -> None:
        super().__init__()
        self.norm, self.shuffle, self.projection = norm, shuffle, projection

    @property
    def last(self) -> Projection:
        return [module for module in self.modules() if isinstance(module, Projection)][-1]

    def forward(self, hidden: Tensor) -> tuple[Tensor]:
        return (self.projection(self.shuffle(self.norm(hidden))),)


class Tower:
    """Builds float32 sections from a whole vision model, one at a time, and leaves the model as it is."""

    def __init__(self, whole: Any, vision: Vision) -> None:
        self.body, self.vision, self.config = whole.model, vision, whole.config
        self._is_internvl = vision.model_type == "internvl"
        self._tower = self.body.vision_tower if self._is_internvl else self.body.vision_model
        self._layers = self._tower.encoder.layer if self._is_internvl else self._tower.encoder.layers

    @functools.cached_property
    def wiring(self) -> Wiring:
        vision, text = self.vision, self.config.get_text_config()
        hidden = [1, vision.patches + self._is_internvl, vision.width]

        def section(
            source: str, shape: list[int], result: str, kind: Any = "layer", width: int = vision.width
        ) -> Section:
            return Section(kind=kind, inputs=[source], outputs=[result], width=width, input_shape=shape)

        sections = {PATCHES: section(PIXELS, [1, 3, vision.side, vision.side], hidden_after(-1))}
        for index in range(vision.layers):
            sections[layer_name(index)] = section(hidden_after(index - 1), hidden, hidden_after(index))
        sections["head"] = section(hidden_after(vision.layers - 1), hidden, ROWS, "head", text.hidden_size)
        return Wiring(sections, vision.rows, None)

    @torch.no_grad()
    def section(self, name: str) -> Any:
        if name == PATCHES:
            return self._patches()
        section = self._projector() if name == "head" else self._layer(int(name.removeprefix("layers.")))
        _use_plain_modules(section)
        use_htp_modules(section, self.config.vision_config, self.vision.width // self.vision.heads)
        return section.eval()

    def _patches(self) -> Patches:
        embeddings, vision = _copied(self._tower.embeddings), self.vision
        across = vision.side // vision.patch
        mask = () if self._is_internvl else (torch.ones(1, across, across, dtype=torch.bool),)
        (convolution,) = (module for module in embeddings.modules() if isinstance(module, nn.Conv2d))
        return Patches(
            convolution.weight.data, embeddings(torch.zeros(1, 3, vision.side, vision.side), *mask), vision.patches
        )

    def _layer(self, index: int) -> TowerLayer:
        layer = _copied(self._layers[index])
        (layer.attention if self._is_internvl else layer.self_attn).config._attn_implementation = IMPLEMENTATION
        return TowerLayer(layer, () if self._is_internvl else (None,))

    def _projector(self) -> Projector:
        body, vision = self.body, self.vision
        if self._is_internvl:
            shuffle = functools.partial(_internvl_shuffle, body, vision)
            projector = Projector(_copied(self._tower.layernorm), shuffle, _copied(body.multi_modal_projector))
        else:
            shuffle = functools.partial(body.connector.pixel_shuffle, scale_factor=vision.shuffle)
            projector = Projector(
                _copied(self._tower.post_layernorm), shuffle, _copied(body.connector.modality_projection)
            )
        return projector


def _internvl_shuffle(body: Any, vision: Vision, hidden: Tensor) -> Tensor:
    across = vision.side // vision.patch
    grid = hidden[:, 1:].reshape(1, across, across, -1)
    return body.pixel_shuffle(grid, scale_factor=1 / vision.shuffle).reshape(1, vision.rows, -1)


def _copied(module: nn.Module) -> Any:
    return copy.deepcopy(module).requires_grad_(False).float()


def _use_plain_modules(module: nn.Module) -> None:
    for name, child in module.named_children():
        if isinstance(child, nn.LayerNorm):
            setattr(module, name, CentredNorm(child))
        elif isinstance(child, nn.Dropout):
            setattr(module, name, nn.Identity())
        else:
            _use_plain_modules(child)
