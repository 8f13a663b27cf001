"""Speed on the device. It is always a prediction: none of it was measured there."""

import functools
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from pydantic import Field

from qexport.checkpoints.architecture import Architecture
from qexport.files.schema import Record, Settings, is_none
from qexport.files.yamlfile import read_table
from qexport.htp.records import CallCost, Compilation
from qexport.plan.costs import Rates, call_microseconds, encoder_microseconds
from qexport.quant_recipes.recipe import Recipe
from qexport.quant_recipes.socs import find_soc
from qexport.runners.target import Target

PROMPT_TOKENS = 128
# What a lookahead call gives in chat answers of SmolLM2-135M: usually, and at least and at most in an answer.
LOOKAHEAD_TOKENS = 1.3, 1.1, 1.6
SIMULATED = "QNN's cycle simulation of this file's graphs, without the runner's own work or heat"

SpeedSource = Literal["simulation", "model"]


class Speed(Record):
    decode_tokens_per_second: float
    decode_tokens_per_second_low: float
    decode_tokens_per_second_high: float
    prefill_tokens_per_second: float
    prefill_tokens_per_second_low: float
    prefill_tokens_per_second_high: float
    first_token_seconds: float  # after a prompt of PROMPT_TOKENS
    encoder_seconds: float | None = Field(
        None, exclude_if=is_none
    )  # for a picture, before its rows are read as a prompt
    source: SpeedSource
    basis: str  # what the prediction rests on


class ChipSpeed(Settings):
    socs: list[str] = []
    htp: list[int] = []  # for the chips of these versions that no row names
    rates: str
    factor: float = 1.0  # times the speed that those rates give
    low: float
    high: float
    basis: str


class SpeedTable(Settings):
    rates: dict[str, Rates]
    chips: list[ChipSpeed]

    def row_of(self, name: str) -> ChipSpeed:
        named = (row for row in self.chips if name in row.socs)
        return next(named, None) or next(row for row in self.chips if find_soc(name).htp in row.htp)


@functools.cache
def speed_table() -> SpeedTable:
    return SpeedTable(**read_table(Path(__file__).with_name("speed.yaml")))


def rates_of(soc: str) -> Rates:
    return speed_table().rates[speed_table().row_of(soc).rates]


def modelled_speed(model: Architecture, recipe: Recipe, target: Target) -> Speed:
    row = speed_table().row_of(target.soc)
    rates, costs = rates_of(target.soc), {}
    for method in target.file_methods:
        time = call_microseconds(model, recipe, method, rates, target.runner.keeps_cache) / row.factor
        costs[method.name] = CallCost(
            microseconds=math.ceil(time),
            least_microseconds=math.ceil(time / row.high),
            most_microseconds=math.ceil(time / row.low),
        )
    encoder = round(encoder_microseconds(model.vision, rates) / row.factor) if model.vision else None
    return _speed(target, costs, encoder, "model", f"a model of bytes and arithmetic, {row.basis}")


def simulated_speed(target: Target, costs: Mapping[str, CallCost], encoder: Compilation | None = None) -> Speed | None:
    """None for a chip that QNN does not simulate."""
    seeing = sum(cost.microseconds for cost in encoder.simulated.values()) if encoder else None
    return _speed(target, costs, seeing, "simulation", SIMULATED) if costs.keys() == target.methods.keys() else None


def _speed(
    target: Target, costs: Mapping[str, CallCost], encoder: int | None, source: SpeedSource, basis: str
) -> Speed:
    decode, prefill = target.file_methods[0], target.file_methods[-1]
    usual, low, high = _rates(costs[decode.name], LOOKAHEAD_TOKENS if target.lookahead else (1, 1, 1))
    reading = _rates(costs[prefill.name], (prefill.tokens,) * 3)
    return Speed(
        decode_tokens_per_second=usual,
        decode_tokens_per_second_low=low,
        decode_tokens_per_second_high=high,
        prefill_tokens_per_second=reading[0],
        prefill_tokens_per_second_low=reading[1],
        prefill_tokens_per_second_high=reading[2],
        first_token_seconds=math.ceil(PROMPT_TOKENS / prefill.tokens) * costs[prefill.name].microseconds / 1e6,
        encoder_seconds=encoder and encoder / 1e6,
        source=source,
        basis=basis
        + (f"; {LOOKAHEAD_TOKENS[0]} tokens a call, as in SmolLM2's chat answers" if target.lookahead else ""),
    )


def _rates(cost: CallCost, tokens: tuple[float, ...]) -> list[float]:
    """The usual, the low and the high number of tokens a second."""
    times = cost.microseconds, cost.most_microseconds, cost.least_microseconds
    return [round(1e6 * count / time, 1) for count, time in zip(tokens, times, strict=True)]
