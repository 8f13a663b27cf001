"""Quantizes an image encoder one section at a time, each on the output of the quantized ones before it."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qexport.checkpoints.vision import PictureFormat
from qexport.events import Advance
from qexport.host.threads import in_threads, threads_per_op
from qexport.models.htp_modules import Projection
from qexport.models.tower import Projector, Tower
from qexport.models.wiring import stored_name
from qexport.quant_recipes.recipe import Recipe, WeightFormat
from qexport.quantize import folds
from qexport.quantize.graphs import Graphs
from qexport.quantize.multipliers import fit_multipliers
from qexport.quantize.ranges import Ranges
from qexport.quantize.rounding import round_weight
from qexport.quantized.encodings import Encoding
from qexport.quantized.model import join_sections
from qexport.quantized.operands import exact_operands
from qexport.quantized.prepared import OUTPUT


def into_decoder(config: Any, recipe: Recipe, rows: Tensor) -> Tensor:
    """Rows as the decoder's first layer gets its embeddings."""
    rows = rows * getattr(config, "embedding_multiplier", 1.0)
    return folds.spread(rows) if folds.rotates(config, recipe) else rows


def folded_section(tower: Tower, name: str, *, recipe: Recipe) -> Any:
    section = tower.section(name)
    if isinstance(section, Projector):
        fold, last = partial(into_decoder, tower.config.get_text_config(), recipe), section.last
        last.matrix.copy_(fold(last.matrix.T).T)
        if last.bias is not None:
            last.bias.copy_(fold(last.bias[None])[0])
    return section


def pixel_encoding(form: PictureFormat) -> Encoding:
    ends = [
        (value * form.rescale - mean) / std for value in (0, 255) for mean, std in zip(form.mean, form.std, strict=True)
    ]
    return Encoding.spanning(min(ends), max(ends))


@torch.no_grad()
@threads_per_op(1)
def quantize_encoder(
    tower: Tower, pixels: list[Tensor], form: PictureFormat, recipe: Recipe, path: Path, advance: Advance
) -> list[Tensor]:
    """Write the encoder to `path`, and return each picture's rows.

    Its time goes into arithmetic and not into reading weights, so fewer than 8 bits would gain it no speed.
    """
    assert recipe.kv_bits, "the plan resolves it"
    wiring, bits = tower.wiring, WeightFormat(bits=max(8, recipe.weights.bits))
    graphs, given, states, files = Graphs(wiring, recipe.kv_bits), pixel_encoding(form), pixels, {}
    for index, (name, described) in enumerate(wiring.sections.items()):
        advance(index, len(wiring.sections))
        section = folded_section(tower, name, recipe=recipe)
        parts = ((stored_name(key), part) for key, part in section.named_modules() if isinstance(part, Projection))
        weights = {key: round_weight(part.matrix, bits) for key, part in parts}
        graph, result = graphs.with_constants(type(section).__name__, name, section, weights)
        operands, ranges = exact_operands(result, "cpu"), Ranges(name, graph.origins)
        run = partial(graph.run, operands=operands, visit=ranges.observe)
        states = [outputs[0] for outputs in in_threads(run, [(own,) for own in states])]
        result.encodings = ranges.encodings(recipe.kv_bits)
        fit_multipliers(result, graph.matmuls, {"hidden": given})
        given, files[name] = result.encodings[OUTPUT], path.with_name(f"{path.name}.{name}")
        result.save(name, described, files[name])
    fields = {"config": {}, "context": wiring.context, "window": None, "kv_bits": recipe.kv_bits}
    join_sections(files, path, pixels=pixel_encoding(form), **fields)
    for file in files.values():
        file.unlink()
    return [rows[0] for rows in states]
