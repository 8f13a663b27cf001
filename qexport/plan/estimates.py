"""Sizes on the device, predicted from the config alone."""

from qexport.checkpoints.architecture import Architecture
from qexport.files.schema import Record
from qexport.quant_recipes.recipe import Recipe, WeightFormat
from qexport.runners.state_rows import rows_of
from qexport.runners.target import Target

# Measured on compiled files; docs/measurements.md compares them with the results.
BYTES_PER_ROW, BYTES_PER_PACKED_ROW = 8, 2
BYTES_PER_BLOCK = 1
CODE_BYTES_PER_HEAD = 10_000
CODE_BYTES_PER_WEIGHT = 0.0025
EVICTOR_CODE_BYTES, UNPACKING_CODE_BYTES = 180_000, 16_000
ENCODER_CODE_BYTES = 100  # for each patch in each head


class Sizes(Record):
    file_bytes: int  # with the other files that the runner loads
    bytes_per_token: int  # weights that one decode step reads
    cache_bytes: int
    device_memory_bytes: int


class Estimates(Sizes):
    host_memory_bytes: int  # the peak, with what runs side by side on this host
    least_memory_bytes: int = 0  # with one task at a time
    compiler_memory_bytes: int = 0  # for the largest shard
    disk_bytes: int  # the bundle and the stage cache
    seconds: int = 0  # on this host's CPU, from an empty cache
    quantizing_seconds: int = 0  # the part of them for one quantization
    finishing_seconds: int = 0  # and for all that follows the last: compiling, verifying and measuring


def matrix_bytes(rows: int, columns: int, form: WeightFormat) -> int:
    form = form.fitted(columns)
    blocks = columns // form.block if form.block else 0
    return rows * (columns * form.bits // 8 + blocks * BYTES_PER_BLOCK + BYTES_PER_ROW)


def _layer_bytes(model: Architecture, recipe: Recipe) -> list[int]:
    return [
        sum(
            matrix_bytes(*shape, recipe.format_of(name, layer, model.layers))
            for name, shape in model.projections_of(layer).items()
        )
        for layer in range(model.layers)
    ]


def _table_bytes(model: Architecture, recipe: Recipe, width: int) -> int:
    bits = recipe.table_bits(width)
    per_row, code = (BYTES_PER_PACKED_ROW, UNPACKING_CODE_BYTES) if bits < 8 else (BYTES_PER_ROW, 0)
    return model.vocabulary * (width * bits // 8 + per_row) + code


def _embedding_bytes(model: Architecture, recipe: Recipe) -> int:
    return _table_bytes(model, recipe, model.width)


def _token_input_bytes(model: Architecture, recipe: Recipe) -> list[int]:
    widths = (model.shape_of(layer).token_input for layer in range(model.layers))
    return [_table_bytes(model, recipe, width) if width else 0 for width in widths]


def _head_bytes(model: Architecture, recipe: Recipe) -> int:
    return matrix_bytes(model.vocabulary, model.width, recipe.head)


def section_bytes(model: Architecture, recipe: Recipe) -> list[int]:
    """Of each layer. The embedding counts to the first, and the head to the last."""
    sizes = [sum(parts) for parts in zip(_layer_bytes(model, recipe), _token_input_bytes(model, recipe), strict=True)]
    sizes[0] += _embedding_bytes(model, recipe)
    sizes[-1] += _head_bytes(model, recipe)
    return sizes


def bytes_per_token(model: Architecture, recipe: Recipe) -> int:
    return sum(_layer_bytes(model, recipe)) + _head_bytes(model, recipe)


def cache_bytes(model: Architecture, layer: int, context: int, recipe: Recipe, file_keeps_it: bool) -> int:
    """Of all that a layer remembers, but for the few rows of a convolution in a file that keeps them."""
    shape = model.shape_of(layer)
    if shape.attends:
        return 2 * shape.kv_heads * shape.head_size * context * (recipe.kv_bits or 16) // 8
    if not file_keeps_it:
        return 2 * rows_of(model, shape).width * context
    return 2 * shape.delta.heads * shape.delta.key_size * shape.delta.value_size if shape.delta else 0


def encoder_bytes(model: Architecture, recipe: Recipe) -> int:
    assert model.vision
    vision = model.vision
    code = vision.layers * vision.heads * vision.patches * ENCODER_CODE_BYTES
    return vision.weights(model.width) * max(8, recipe.weights.bits) // 8 + 2 * vision.patches * vision.width + code


def sizes_of(model: Architecture, recipe: Recipe, target: Target) -> Sizes:
    methods = len(target.methods)
    per_token = bytes_per_token(model, recipe)
    weights = per_token + _embedding_bytes(model, recipe) + sum(_token_input_bytes(model, recipe))
    code = methods * (model.layers * model.heads * CODE_BYTES_PER_HEAD + model.weights * CODE_BYTES_PER_WEIGHT)
    file = int(weights * (1 if target.weight_sharing else methods) + code)
    shapes = [model.shape_of(layer) for layer in range(model.layers)]
    keeps, own = target.runner.keeps_cache, (layer for layer, shape in enumerate(shapes) if shape.mixer != "shared")
    cache = sum(cache_bytes(model, layer, target.context, recipe, keeps) for layer in own)
    logits = 2 * model.vocabulary * sum(target.methods.values())
    buffers = cache + logits
    if model.vision:  # the token table is stored once, beside the encoder
        file += encoder_bytes(model, recipe) - _embedding_bytes(model, recipe) * (
            0 if target.weight_sharing else methods - 1
        )
    if target.sinks:  # each method has a 16-bit matrix for each layer, and room for a copy of the cache
        file += EVICTOR_CODE_BYTES + methods * sum(2 * shape.head_size**2 for shape in shapes)
        buffers += methods * cache
    return Sizes(file_bytes=file, bytes_per_token=per_token, cache_bytes=cache, device_memory_bytes=file + buffers)
