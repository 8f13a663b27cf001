"""Compares the wrapped float model with the one that transformers runs."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from qexport.checkpoints.architecture import families
from qexport.errors import GateError
from qexport.host.threads import in_threads
from qexport.models.kv_buffer import HOST_CALL, run_section
from qexport.models.picture_rows import PictureRows
from qexport.models.sections import LINEAR, Decoder
from qexport.models.wiring import POSITIONS, hidden_after

LENGTH = 64
TOLERANCE = 2e-3  # float32 sums in another order stay a hundred times below this
LOGIT_ROWS = 64


@torch.no_grad()
def check_parity(
    decoder: Decoder,
    section: Callable[..., Any],
    reference: Callable[[], Any] | None = None,
    rare_tokens: Sequence[int] = (),
) -> float:
    """Run the context's first and last positions through `section`s in several calls; return the worst error.

    `section` takes the arguments of `Decoder.section`. `reference` loads the original. Without it the decoder's own
    model serves, which leaves its loading unchecked. The text is random, and starts with `rare_tokens`.
    """
    # Only the whole context shows a state's drift, or an unlisted family's own way to mask by distance.
    is_plain = decoder.config.model_type in families() and LINEAR not in decoder.layer_types
    length = min(LENGTH, decoder.context) if is_plain else decoder.context
    positions = torch.arange(length)
    positions[length // 2 :] += decoder.context - length
    tokens = torch.randint(decoder.vocabulary, (1, length), generator=torch.Generator().manual_seed(0))
    tokens[0, : len(rare_tokens)] = torch.tensor(rare_tokens, dtype=tokens.dtype)
    rows = torch.linspace(0, length - 1, min(length, LOGIT_ROWS)).long()
    original = reference() if reference else decoder.model
    expected = original(
        input_ids=tokens, position_ids=positions[None], attention_mask=torch.ones_like(tokens), logits_to_keep=rows
    ).logits
    del original  # before the sections take their memory

    advice = (
        f"qexport does not reproduce this {decoder.config.model_type!r} model; `qexport models` lists the families."
    )
    try:
        logits = logits_of_sections(decoder, section, tokens, positions, rows)
    except (TypeError, AttributeError, ValueError, RuntimeError) as error:
        raise GateError(f"The model's layers do not run with a static cache ({error}). {advice}") from error

    errors = ((logits - expected).norm(dim=-1) / expected.norm(dim=-1))[0]
    if not errors.max() <= TOLERANCE:
        position = int(positions[rows[errors.argmax()]])
        raise GateError(
            f"The wrapped float model differs from the original by {errors.max():.2%} at position {position}. {advice}",
            figures={"error": float(errors.max()), "allowed": TOLERANCE, "position": position},
        )
    return float(errors.max())


def logits_of_sections(
    decoder: Decoder,
    section: Callable[..., Any],
    tokens: Tensor,
    positions: Tensor,
    rows: Tensor,
    pictures: PictureRows | None = None,
) -> Tensor:
    """Those `rows` of the logits, from at least two calls of each section."""
    wiring, wires = decoder.wiring, {POSITIONS: positions[None]}
    for name in decoder.section_names[:-1]:
        if name.startswith("embedding"):
            embedded = section(name, tokens[0]).table[None]
            wires[wiring.sections[name].outputs[0]] = pictures.over(embedded) if pictures else embedded
        else:
            wires |= run_section(section(name), wiring, name, wires, longest=min(HOST_CALL, len(positions) // 2))
        wires = {wire: wires[wire] for wire in wires.keys() & wiring.read_after(name)}
    hidden = wires[hidden_after(decoder.depth - 1)][:, rows]
    return torch.cat(in_threads(lambda piece: section("head", piece)(hidden)[0], decoder.vocabulary_pieces), -1)
