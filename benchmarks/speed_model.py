"""Fits the figures of qexport/plan/speed.yaml, and prints how well they predict.

python benchmarks/speed_model.py WORK_DIR

WORK_DIR is that of device_speed.py. The rates are fitted to its simulated calls, and a factor for each phone to
every second one of the published speeds. The others are held out.
"""

import json
import sys
from pathlib import Path

import numpy as np
import yaml
from scipy.optimize import least_squares

from qexport.checkpoints.architecture import Architecture, read_architecture
from qexport.htp.call_shapes import Method
from qexport.plan.costs import Rates, call_microseconds
from qexport.quant_recipes.recipe import Recipe
from qexport.runners.records import DECODE
from qexport.runners.target import Target

START = {"byte": 20, "block_weight": 12, "score": 2000}
START |= {"weight_per_token": 0.1, "score_per_token": 100, "output_per_token": 50}
SHAPE_KEYS = ["num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads"]
SHAPE_KEYS += ["num_key_value_heads", "head_dim", "vocab_size"]
PHONES = {"SM8650": "SA8255", "SM8750": "SA8797"}  # and whose rates each takes
DEVIATIONS = 1.282  # a range this wide holds four in five of a normal distribution


def simulated_calls(work, soc):
    for file in sorted(work.glob(f"*-{soc}.json")):
        result = json.loads(file.read_text())
        model, recipe = Architecture(**result["architecture"]), Recipe(**result["recipe"])
        target = Target(**result["settings"])
        for method in target.file_methods:
            yield (model, recipe, method), result[method.name]["microseconds"]


def fit_rates(calls):
    def rates(logarithms):
        return Rates(**{name: float(f"{value:.3g}") for name, value in zip(START, np.exp(logarithms), strict=True)})

    def errors(logarithms):
        exact = Rates(**dict(zip(START, np.exp(logarithms), strict=True)))
        return [np.log(call_microseconds(*call, exact) / time) for call, time in calls]

    start = np.log(list(START.values()))
    fitted = least_squares(errors, start, bounds=(start - 7, start + 3)).x
    return rates(fitted), np.exp(errors(fitted)) - 1


def published_ratios(soc, rates):
    """Each published speed over the one that the rates give."""
    table = yaml.safe_load(Path(__file__).with_name("published_speeds.yaml").read_text())
    for row in (row for row in table["speeds"] if soc in row):
        config = dict(zip(SHAPE_KEYS, table["shapes"][row["model"]], strict=True)) | {"model_type": "llama"}
        recipe = Recipe(name="published", **table["recipes"][row.get("recipe", row["model"])])
        step = Method(DECODE, 1, row.get("context", 1024))
        yield row[soc] * call_microseconds(read_architecture(config, row["model"]), recipe, step, rates) / 1e6


def fit_phone(soc, rates):
    logarithms = np.log(list(published_ratios(soc, rates)))
    fitted, held_out = logarithms[::2], logarithms[1::2]
    middle, spread = fitted.mean(), DEVIATIONS * fitted.std(ddof=1)
    errors = np.abs(np.exp(middle - held_out) - 1)
    print(
        f"{soc}: factor {np.exp(middle):.2f}, low {np.exp(-spread):.2f}, high {np.exp(spread):.2f}, from "
        f"{len(fitted)} figures. Of {len(held_out)} others the range holds {(abs(held_out - middle) <= spread).sum()}; "
        f"median error {np.median(errors):.0%}, largest {errors.max():.0%}"
    )


def main():
    rates = {}
    for soc in PHONES.values():
        rates[soc], errors = fit_rates(list(simulated_calls(Path(sys.argv[1]), soc)))
        print(f"{soc}: {rates[soc].model_dump()}")
        print(f"  {len(errors)} calls, off by {errors.min():+.0%} to {errors.max():+.0%}")
    for soc, source in PHONES.items():
        fit_phone(soc, rates[source])


if __name__ == "__main__":
    main()
