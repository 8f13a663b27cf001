"""Changes to a section's weights that leave the float model as it is and make it easier to quantize."""

from typing import Any

import torch
from torch import Tensor, nn

from qexport.checkpoints.architecture import can_rotate
from qexport.host.matmul import linear
from qexport.host.threads import in_threads
from qexport.models.htp_modules import Projection
from qexport.models.layers import AttentionLayer, Layer
from qexport.models.sections import Embedding, Head, projections
from qexport.quant_recipes.recipe import GATES, Recipe

# No channel is scaled by more than this, so that one that calibration never excited stays harmless.
LARGEST_SCALING = 1024.0
ROTATED_ROWS = 256  # at once
QUERY_NORMS, KEY_NORMS = ("q_norm", "query_layernorm", "q_layernorm"), ("k_norm", "key_layernorm", "k_layernorm")
MIXER_NORMS, MLP_NORMS = ("input_layernorm", "operator_norm"), ("post_attention_layernorm", "ffn_norm")
MIXER_READERS = ("q_proj", "k_proj", "v_proj", "z_proj", *GATES)


def spread(rows: Tensor) -> Tensor:
    """An orthogonal transform of the last axis that spreads any one channel over all of them.

    Fixed random signs and then the Hartley transform, which unlike Hadamard's exists for every width.
    """
    signs = torch.randint(2, rows.shape[-1:], generator=torch.Generator().manual_seed(0)) * 2.0 - 1
    spectrum = torch.fft.fft(rows * signs, norm="ortho")
    return spectrum.real - spectrum.imag


def rotates(config: Any, recipe: Recipe) -> bool:
    return recipe.rotate and can_rotate(config.model_type)


def rotate_residual(section: nn.Module, rotation: Tensor | None = None) -> None:
    """Rotate the residual stream, whose few huge channels would otherwise set every range (QuaRot's R1)."""
    fold_gains(section)
    pieces = [piece for rows in residual_rows(section) for piece in rows.split(ROTATED_ROWS)]
    in_threads(lambda rows: rows.copy_(_rotated(rows.contiguous(), rotation)), pieces)


def _rotated(rows: Tensor, rotation: Tensor | None) -> Tensor:
    return spread(rows) if rotation is None else linear(rows, rotation.T)


def fold_gains(section: nn.Module) -> None:
    """Move the norms' gains into the projections. An RMS norm without its gain commutes with a rotation."""
    for norm, readers in _readers(section):
        for reader in readers:
            reader.matrix.mul_(norm.weight)
        norm.weight.fill_(1.0)


def residual_rows(section: nn.Module) -> list[Tensor]:
    """Views of the weights whose last axis is the residual stream."""
    rows = [reader.matrix for _, readers in _readers(section) for reader in readers]
    if isinstance(section, Layer):
        writers = [projections(section)[name] for name in ("o_proj", "down_proj")]
        rows += [writer.matrix.T for writer in writers] + [item.bias[None] for item in writers if item.bias is not None]
    return [section.table] if isinstance(section, Embedding) else rows


def _readers(section: nn.Module) -> list[tuple[Any, list[Projection]]]:
    """Each norm of the residual stream, with the projections that follow it."""
    parts = projections(section)
    if isinstance(section, Layer):
        mixer, mlp = [parts[name] for name in MIXER_READERS if name in parts], [parts["gate_proj"], parts["up_proj"]]
        return [(_norm(section.layer, MIXER_NORMS), mixer), (_norm(section.layer, MLP_NORMS), mlp)]
    return [(section.norm, [section.lm_head])] if isinstance(section, Head) else []


def balance_keys(
    section: AttentionLayer, query_peaks: Tensor, key_peaks: Tensor, rotary: int, interleaved: bool
) -> Tensor:
    """Divide large key channels and multiply the same query channels, until both have like peaks.

    Peaks are [heads, D], after RoPE. The two channels of a RoPE pair mix, so they get one factor.
    Returns what the keys were divided by.
    """
    attention, parts = section.layer.self_attn, projections(section)
    kv_heads, size = key_peaks.shape
    peaks = torch.stack([query_peaks.view(kv_heads, -1, size).amax(1), key_peaks])
    channels = torch.arange(size, device=peaks.device)
    rotary = min(rotary, size)  # a table may hold more than the angles
    partners = channels ^ 1 if interleaved else (channels + rotary // 2) % rotary
    peaks = torch.maximum(peaks, peaks[..., torch.where(channels < rotary, partners, channels)])
    # A norm would undo a scaling of the projection, so its gain takes the factors.
    query_norm, key_norm = _norm(attention, QUERY_NORMS), _norm(attention, KEY_NORMS)
    if key_norm is not None and len(key_norm.weight) == size:  # one gain serves all heads
        factors = _bounded((peaks[1].amax(0, keepdim=True) / peaks[0].amax(0, keepdim=True)).sqrt())
    else:
        factors = _bounded((peaks[1] / peaks[0]).sqrt())
    query_factors = factors.repeat_interleave(len(query_peaks) // len(factors), 0)
    if key_norm is None:
        _scale_rows(parts["q_proj"], query_factors)
        _scale_rows(parts["k_proj"], 1 / factors)
    else:
        query_norm.weight.mul_(query_factors.flatten()[: len(query_norm.weight)])
        key_norm.weight.div_(factors.flatten())
    return factors


def _norm(owner: nn.Module, names: tuple[str, ...]) -> Any:
    return next((getattr(owner, name) for name in names if hasattr(owner, name)), None)


def balance_values(section: AttentionLayer, value_peaks: Tensor) -> Tensor:
    """Even out the value channels [heads, D] against `o_proj`. Returns what its inputs were divided by."""
    parts = projections(section)
    factors = _bounded((value_peaks / value_peaks.median()).sqrt())
    _scale_rows(parts["v_proj"], 1 / factors)
    columns = factors.repeat_interleave(parts["o_proj"].matrix.shape[1] // factors.numel(), 0).flatten()
    parts["o_proj"].matrix.mul_(columns)
    return columns


def _bounded(factors: Tensor) -> Tensor:
    return factors.nan_to_num(1.0).clamp(1 / LARGEST_SCALING, LARGEST_SCALING)


def _scale_rows(projection: Projection, factors: Tensor) -> None:
    projection.matrix.mul_(factors.reshape(-1, 1))
    if projection.bias is not None:
        projection.bias.mul_(factors.flatten())
