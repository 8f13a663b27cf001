"""Leaf modules that compute what transformers' do, in forms that become single HTP ops."""

from collections import OrderedDict
from typing import Any, Self

import scipy.linalg
import torch
from torch import Tensor, nn

from qexport.checkpoints.architecture import families
from qexport.host.matmul import linear_in_pieces

# Recipes and folds know a projection by its last name, which in Granite 4.0 and LFM2 is another.
ROLES = {"output_linear": "down_proj", "w1": "gate_proj", "w3": "up_proj", "w2": "down_proj", "out_proj": "o_proj"}


class Projection(nn.Module):
    """A linear layer as a 1x1 convolution, which the HTP runs faster."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        self.weight = nn.Buffer(weight[:, :, None, None])  # [outputs, inputs, 1, 1]
        self.bias = None if bias is None else nn.Buffer(bias)

    @classmethod
    def of(cls, linear: nn.Linear) -> Self:
        return cls(linear.weight.data, None if linear.bias is None else linear.bias.data)

    @property
    def matrix(self) -> Tensor:
        """A view of the weight: writing to it changes the layer."""
        return self.weight[:, :, 0, 0]

    def forward(self, states: Tensor) -> Tensor:
        if torch.compiler.is_exporting():
            image = states.unsqueeze(0) if states.dim() == 3 else states
            image = torch.conv2d(image.permute(0, 3, 1, 2), self.weight).permute(0, 2, 3, 1)
            states = image.squeeze(0) if states.dim() == 3 else image
        else:  # the host's convolution is slower
            states = linear_in_pieces(states, len(self.weight), self.matrix.__getitem__)
        # A convolution's own bias is an int32 in units of input scale times weight scale, which the
        # large key biases of Qwen2 can overflow.
        return states if self.bias is None else states + self.bias


class PackedProjection(nn.ModuleDict):
    """A fused linear layer taken apart, so that each part can have its own precision."""

    def __init__(self, linear: nn.Linear, rows: dict[str, int]) -> None:
        weights = linear.weight.data.split(list(rows.values()))
        biases = [None] * len(rows) if linear.bias is None else linear.bias.data.split(list(rows.values()))
        super().__init__({name: Projection(*part) for name, *part in zip(rows, weights, biases, strict=True)})

    def forward(self, states: Tensor) -> Tensor:
        return torch.cat([part(states) for part in self.values()], -1)


class Norm(nn.Module):
    """An RMS norm with a stored gain, which lowers to one op."""

    def __init__(self, original: Any, size: int = 0) -> None:
        """`size` is that of a norm without a gain."""
        super().__init__()
        self.eps = original.variance_epsilon if hasattr(original, "variance_epsilon") else original.eps
        # Ask the module for its gain, since some families store it less one.
        ones = torch.ones(original.weight.shape if hasattr(original, "weight") else size)
        self.weight = nn.Buffer(original(ones).detach() * (1 + self.eps) ** 0.5)

    def forward(self, states: Tensor) -> Tensor:
        return torch.rms_norm(states, self.weight.shape, self.weight, self.eps)


def hadamard(size: int) -> Tensor:
    """An orthogonal matrix of Hadamard blocks, as large as the powers of two in `size` allow."""
    block = size & -size
    matrix = torch.tensor(scipy.linalg.hadamard(block), dtype=torch.float32) / block**0.5
    # ExecuTorch turns Sylvester's exact matrix into an op that only QNN 2.47 and later have.
    matrix[0] *= -1
    return torch.block_diag(*[matrix] * (size // block))


def use_htp_modules(module: nn.Module, config: Any, head_size: int) -> None:
    """Replace every linear layer and RMS norm below `module`."""
    for name, child in module.named_children():
        if isinstance(child, nn.Linear):
            setattr(module, name, _projection(name, child, config, head_size))
        elif type(child).__name__.endswith("RMSNorm"):
            setattr(module, name, Norm(child, head_size))
        else:
            use_htp_modules(child, config, head_size)


def _projection(name: str, linear: nn.Linear, config: Any, head_size: int) -> nn.Module:
    if name == "qkv_proj":
        keys = config.num_key_value_heads * head_size
        return PackedProjection(linear, {"q_proj": linear.out_features - 2 * keys, "k_proj": keys, "v_proj": keys})
    if name in ("gate_up_proj", "input_linear"):
        return PackedProjection(linear, dict.fromkeys(("gate_proj", "up_proj"), linear.out_features // 2))
    # Only for listed families: a stored model of another one knows its projections by their own names.
    if name in ROLES and config.model_type in families():
        return nn.Sequential(OrderedDict({ROLES[name]: Projection.of(linear)}))
    return Projection.of(linear)
