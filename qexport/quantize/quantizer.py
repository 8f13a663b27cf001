"""Quantizes a model one section at a time. Each section is calibrated on the output of the quantized ones before it."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from qexport.bundle.local_paths import without_paths
from qexport.bundle.manifest import QUANTIZED
from qexport.checkpoints.architecture import families, family_of
from qexport.events import Advance
from qexport.host.cache import Entry
from qexport.host.isolation import release_memory
from qexport.host.matmul import rough
from qexport.host.threads import in_rounds, in_threads, threads_per_op
from qexport.models.first_token_scale import find_first_token_scale
from qexport.models.htp_modules import hadamard
from qexport.models.kv_buffer import head_call, run_section
from qexport.models.layers import AttentionLayer, DeltaLayer, Gemma4Layer, Layer
from qexport.models.picture_rows import PictureRows
from qexport.models.sections import Decoder, projections, with_rough_products, with_shared_tensors
from qexport.models.wiring import LOGITS, POSITIONS, TOKENS, layer_index
from qexport.quant_recipes.recipe import HEAD, Recipe
from qexport.quantize import folds
from qexport.quantize.graphs import Graphs
from qexport.quantize.layer_weights import round_projections
from qexport.quantize.multipliers import fit_multipliers
from qexport.quantize.ranges import HEADROOM, Ranges
from qexport.quantize.rounding import round_table, round_weight
from qexport.quantize.statistics import Observation, Statistics
from qexport.quantized.encodings import Encoding, QuantizedWeight
from qexport.quantized.graph import FEW_TOKENS
from qexport.quantized.host_section import HostSection
from qexport.quantized.model import R3_WEIGHT, TABLE, QuantizedSection, join_sections, saved_section
from qexport.quantized.operands import exact_operands
from qexport.quantized.prepared import OUTPUT

# R3 costs two small convolutions a layer, so it is used where it shrinks the keys' range by this much.
R3_GAIN = 1.5
# Logits vary little from text to text, and the head is the dearest section to run.
HEAD_WINDOWS = 4
SMALLEST_STATE = 1e-6  # a head that calibration never excited still needs a scale
PRIVATE_KEYS = ("_name_or_path", "auto_map")  # of a config: where it came from

Encodings = dict[str, Encoding]
Window = dict[str, Tensor]
Stream = dict[str, Tensor]  # the wires that later sections read, with one more axis in front for the windows


class PictureWindows(NamedTuple):
    """Calibration windows of conversations about pictures."""

    tokens: list[list[int]]
    rows: list[PictureRows]
    encoding: Encoding  # of all that the encoder can give


def prepared_for_rounding(
    decoder: Decoder, name: str, tokens: slice | Tensor = slice(None), *, recipe: Recipe, rotation: Tensor | None = None
) -> Any:
    """A float section with the folds that need no calibration."""
    section = decoder.section(name, tokens)
    if folds.rotates(decoder.config, recipe):
        folds.rotate_residual(section, rotation)
    return section


@torch.no_grad()
@threads_per_op(1)
def quantize_model(
    decoder: Decoder,
    windows: list[list[int]],
    recipe: Recipe,
    entry: Entry,
    advance: Advance,
    device: str = "cpu",
    before_storing: Callable[[], None] = lambda: None,
    pictures: PictureWindows | None = None,
    rotation: Tensor | None = None,
) -> None:
    """Write QUANTIZED into a cache entry, going on from the last section that an earlier run finished."""
    decoder = Decoder(decoder.model, decoder.context, find_first_token_scale(decoder.model, windows))
    quantizer = SectionQuantizer(decoder, recipe, device, rotation, pictures)
    windows = [*pictures.tokens, *windows] if pictures else windows  # first, since the head sees only a few
    names = decoder.section_names
    done, stream = _resume(entry, names) or (0, {TOKENS: torch.tensor(windows)[:, None]})
    for index, name in list(enumerate(names))[done:]:
        advance(index, len(names))
        producer = decoder.wiring.producers.get(decoder.wiring.sections[name].inputs[0])
        given = {"hidden": saved_section(entry.folder / producer).encodings[OUTPUT]} if producer else {}
        section, stream = quantizer.quantize(name, {wire: rows.to(device) for wire, rows in stream.items()}, given)
        before_storing()
        with entry.writing(name) as path:
            section.save(name, decoder.wiring.sections[name], path)
        with entry.writing(f"{name}.stream") as path:
            save_file({wire: rows.cpu() for wire, rows in stream.items()}, path)
        entry.discard(f"{names[index - 1]}.stream")
        del section
        release_memory()
    config = without_paths(decoder.config.to_dict())
    with entry.writing(QUANTIZED) as path:
        join_sections(
            {name: entry.folder / name for name in names},
            path,
            config={key: value for key, value in config.items() if key not in PRIVATE_KEYS},
            context=decoder.context,
            window=decoder.window,
            kv_bits=quantizer.kv_bits,
            first_token_scale=decoder.first_token and decoder.first_token.model_dump(),
        )
    for name in (*names, "head.stream"):
        entry.discard(name)


def _resume(entry: Entry, names: list[str]) -> tuple[int, Stream] | None:
    for index, name in enumerate(names):
        if not entry.has(name):
            break
        if entry.has(f"{name}.stream"):
            return index + 1, {wire: rows.clone() for wire, rows in load_file(entry.folder / f"{name}.stream").items()}
    return None


class SectionQuantizer:
    def __init__(
        self,
        decoder: Decoder,
        recipe: Recipe,
        device: str,
        rotation: Tensor | None,
        pictures: PictureWindows | None = None,
    ) -> None:
        assert recipe.kv_bits, "the plan resolves it"
        self.decoder, self.recipe, self.kv_bits = decoder, recipe, recipe.kv_bits
        self.device, self.rotation, self.pictures = device, rotation, pictures
        # Torch loads its solvers for a GPU on their first use, and fails if that comes from several threads at once.
        torch.linalg.cholesky_ex(torch.ones(1, 1, device=device))
        self.wiring = decoder.wiring
        self._by_position = {POSITIONS: torch.arange(decoder.context, dtype=torch.int32, device=device)[None]}
        for name in decoder.ropes:
            self._by_position |= self.run(name, decoder.section(name).to(device), {})
        self._graphs = Graphs(self.wiring, self.kv_bits, device)

    def float_section(self, name: str, tokens: slice | Tensor = slice(None)) -> Any:
        return prepared_for_rounding(self.decoder, name, tokens, recipe=self.recipe, rotation=self.rotation).to(
            self.device
        )

    def quantize(self, name: str, stream: Stream, given: Encodings) -> tuple[QuantizedSection, Stream]:
        """`given` has the encoding of the hidden state that the section reads."""
        windows = [dict(zip(stream, rows, strict=True)) for rows in zip(*stream.values(), strict=True)]
        if name.startswith("embedding"):
            result, outputs = self._embedding(name, stream[TOKENS])
        elif name == "head":
            result, outputs = self._head(name, windows, given)
        else:
            result, outputs = self._whole(name, [{}] if name in self.decoder.ropes else windows, given)
        needed = self.wiring.read_after(name) - self._by_position.keys()
        return result, {wire: rows for wire, rows in (stream | outputs).items() if wire in needed}

    def _embedding(self, name: str, tokens: Tensor) -> tuple[QuantizedSection, Stream]:
        def round_piece(piece: slice) -> tuple[QuantizedWeight, Tensor]:
            rows = self.float_section(name, piece).table
            rounded = round_table(rows, self.recipe.table_bits(rows.shape[1]))
            return rounded, torch.stack(rounded.dequantize().aminmax())

        parts, bounds = zip(*in_threads(round_piece, self.decoder.vocabulary_pieces), strict=True)
        table = QuantizedWeight.stacked(parts)
        # Any token can occur, so the range is the whole table's.
        encodings = {OUTPUT: Encoding.spanning(*map(float, torch.cat(bounds).aminmax()))}
        (wire,) = self.wiring.sections[name].outputs
        _, result = self._with_constants(name, self.float_section(name, slice(FEW_TOKENS)), {TABLE: table}, {})
        result.encodings, embedded = encodings, table.look_up(tokens)
        if self.pictures:
            encodings[OUTPUT] = Encoding.covering([encodings[OUTPUT], self.pictures.encoding])
            for window, rows in zip(embedded, self.pictures.rows, strict=False):
                window.copy_(rows.over(window))
        return result, {wire: embedded}

    def _head(self, name: str, windows: list[Window], given: Encodings) -> tuple[QuantizedSection, Stream]:
        small, sample = self.float_section(name, slice(FEW_TOKENS)), self._sample(name, windows)
        statistics, form = self.observe(name, small, windows), self.recipe.head.fitted(self.decoder.width)
        factor = statistics.factor(HEAD, form.block) if statistics.with_hessians else None

        def round_piece(piece: slice) -> tuple[QuantizedWeight, Tensor | None, Tensor]:
            head = self.float_section(name, piece)
            rounded = round_weight(head.lm_head.matrix, form, factor)
            return rounded, head.lm_head.bias, self.run(name, head, sample)[LOGITS]

        parts, biases, logits = zip(*in_threads(round_piece, self.decoder.vocabulary_pieces), strict=True)
        whole = {} if biases[0] is None else {"lm_head.bias": torch.cat(biases)}
        graph, result = self._with_constants(name, small, {HEAD: QuantizedWeight.stacked(parts)}, whole)
        return result, self._calibrate(name, graph, result, windows[:HEAD_WINDOWS], torch.cat(logits, -1), given)

    def _whole(self, name: str, windows: list[Window], given: Encodings) -> tuple[QuantizedSection, Stream]:
        section, weights = self.float_section(name), {}
        if isinstance(section, Layer):
            format_of = partial(self.recipe.format_of, layer=layer_index(name) or 0, depth=self.decoder.depth)
            weights = round_projections(section, self.observe(name, section, windows), format_of)
        exact = self.run(name, section, self._sample(name, windows))[self.wiring.sections[name].outputs[0]]
        graph, result = self._with_constants(name, section, weights, {})
        del section  # before the rounded weights take as much memory
        return result, self._calibrate(name, graph, result, windows, exact, given)

    def observe(self, name: str, section: Any, windows: list[Window], advances: bool = False) -> Statistics:
        """What a float section sees. It also gets the folds that depend on that.

        If it `advances`, each window gets the section's outputs.
        """
        statistics = Statistics(with_hessians=self.recipe.rounding == "gptq")
        observe = partial(self._observe_window, name, with_rough_products(section), advances)
        for some in in_rounds(windows):
            statistics.add(in_threads(observe, some))
        self.fold(name, section, statistics)
        return statistics

    def fold(self, name: str, section: Any, statistics: Statistics) -> None:
        if isinstance(section, AttentionLayer):
            self._fit_to_cache(name, section, statistics)
        if isinstance(section, DeltaLayer):
            section.layer.linear_attn.shrink_states((HEADROOM * statistics.peaks["state"]).clamp(min=SMALLEST_STATE))

    def _observe_window(self, name: str, section: Any, advances: bool, window: Window) -> Observation:
        if not isinstance(section, Layer):  # the Hessian needs only the head's input
            seen = Observation(0)
            seen.add_input(HEAD, section.norm(window[self.wiring.sections[name].inputs[0]]))
            return seen
        seen, own = Observation(self.decoder.context), with_shared_tensors(section)
        if not advances and self.decoder.config.model_type in families() and not isinstance(own, Gemma4Layer):
            last, width = projections(own)["down_proj"], self.decoder.width
            # Nothing that is observed reads its result.
            last.forward = lambda states: states.new_zeros(*states.shape[:-1], width)  # type: ignore[method-assign]
        seen.watch(own)
        window |= self.run(name, own, window, self.wiring.read_after(name) if advances else ())
        return seen

    def _fit_to_cache(self, name: str, section: AttentionLayer, statistics: Statistics) -> None:
        if isinstance(section, Gemma4Layer):  # its norms leave nothing to even out, and other layers may read its keys
            section.use_r3(bool(self.recipe.r3))
            section.to(self.device)
            return
        key_factors = torch.ones(1, 1, device=self.device)
        model_type = self.decoder.config.model_type
        if model_type in families():  # an unlisted model may put anything between a projection and the cache
            cos = self._by_position[f"{self.decoder.rope_of(layer_index(name) or 0)}.cos"]
            peaks, rotary = statistics.peaks, cos.shape[-1] // 2 * 2  # an odd column holds gains
            interleaved = family_of(model_type).interleaved_rope
            key_factors = folds.balance_keys(section, peaks["queries"], peaks["keys"], rotary, interleaved)
            columns = folds.balance_values(section, peaks["values"])
            if statistics.hessians:
                statistics.hessians["o_proj"] /= columns[:, None] * columns
        keys = statistics.first_keys / key_factors[:, None]
        pays = (
            self.kv_bits == 8
            and keys.abs().max() > R3_GAIN * (keys @ hadamard(section.head_size).to(keys).T).abs().max()
        )
        section.use_r3(bool(pays) if self.recipe.r3 is None else self.recipe.r3)
        section.to(self.device)

    def _with_constants(
        self, name: str, section: nn.Module, weights: dict[str, QuantizedWeight], given: dict[str, Tensor]
    ) -> tuple[HostSection, QuantizedSection]:
        return self._graphs.with_constants(
            (self.decoder.kinds[name], R3_WEIGHT in weights), name, section, weights, given
        )

    def _sample(self, name: str, windows: list[Window]) -> Window:
        """One call's worth is enough to rank the sections. The first input sets the length."""
        sample, first = self._by_position | windows[0], self.wiring.sections[name].inputs[0]
        return sample | {first: sample[first][:, : head_call(self.decoder.vocabulary)]}

    def _calibrate(
        self,
        name: str,
        graph: HostSection,
        result: QuantizedSection,
        windows: list[Window],
        exact: Tensor,
        given: Encodings,
    ) -> Stream:
        """Observe ranges with the rounded weights in place. Returns the outputs that later sections read."""
        operands, ranges = exact_operands(result, self.device, rough), Ranges(name, graph.origins)
        wires, sample = self.wiring.sections[name], self._sample(name, windows)
        kept = self.wiring.read_after(name).intersection(wires.outputs)
        run = partial(self.run, name, lambda *inputs: graph.run(inputs, operands, ranges.observe), wanted=kept)
        outputs = in_threads(run, windows)
        result.encodings, result.mask_depth = ranges.encodings(self.kv_bits), ranges.mask_depth()
        fit_multipliers(result, graph.matmuls, given)

        operands = exact_operands(result, self.device)
        rounded = self.run(name, lambda *inputs: graph.simulate(inputs, operands, result.encodings), sample)
        result.loss = float((rounded[wires.outputs[0]].sub_(exact).norm(dim=-1) / exact.norm(dim=-1)).nanmean())
        return {wire: torch.stack([window[wire] for window in outputs]) for wire in kept}

    def run(self, name: str, call: Callable[..., Any], window: Window, wanted: Collection[str] | None = None) -> Window:
        return run_section(call, self.wiring, name, self._by_position | window, wanted)
