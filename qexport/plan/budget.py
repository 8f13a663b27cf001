"""What the estimates say about `--max-size`. The finished bundle is checked exactly."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from qexport.checkpoints.architecture import Architecture
from qexport.errors import InputError
from qexport.quant_recipes.recipe import AUTO, Recipe

# A tokenizer.json takes from about 50 bytes a token to about 130, and a Hub model's is not downloaded for a plan.
TOKENIZER_BYTES_PER_TOKEN = 70
# A budget within this share of the estimate may yet be met, so it gets only a warning.
MARGIN = 0.1


def download_bytes(model: Architecture, file_bytes: int) -> int:
    """All that goes to the device."""
    return file_bytes + TOKENIZER_BYTES_PER_TOKEN * model.vocabulary


class Alternative(NamedTuple):
    """Another export of the same model."""

    recipe: Recipe  # for `auto`, its smallest mix
    is_other_recipe: bool
    size: int
    flags: str = ""  # besides --recipe
    price: str = ""  # of those flags


def is_over_budget(max_size: int, expected: int) -> bool:
    return expected * (1 - MARGIN) > max_size


def over_budget(max_size: int, expected: int, chooses_mix: bool, alternatives: Sequence[Alternative]) -> InputError:
    facts = (
        f"No mix fits the --max-size of {_size(max_size)}: the smallest, with 4 bits throughout, takes "
        f"about {_size(expected)}."
        if chooses_mix
        else f"The device's files would take about {_size(expected)}, and --max-size is {_size(max_size)}."
    )
    return InputError(f"{facts} {_advice(max_size, alternatives)}", key="max_size")


def _advice(max_size: int, alternatives: Sequence[Alternative]) -> str:
    fitting = [item for item in alternatives if item.size <= max_size]
    if not fitting:
        smallest = min(alternatives, key=lambda item: item.size)
        return (
            f"No recipe fits in any layout or mode: the smallest export takes about {_size(smallest.size)} "
            f"({_flags(smallest)}). Raise the budget, or use a smaller model."
        )
    # A recipe that fits as it is needs no other layout or mode.
    plain = [item.recipe for item in fitting if not item.flags]
    shown = [item for item in fitting if not item.flags or item.recipe not in plain]
    prices = dict.fromkeys(f"With {item.flags}, {item.price}." for item in shown if item.flags)
    return "\n  ".join(["These fit:", *(f"{_flags(item)}: {_outcome(item)}" for item in shown), *prices])


def _flags(item: Alternative) -> str:
    recipe = f"--recipe {item.recipe.name}" if item.is_other_recipe else ""
    return f"{item.flags} {recipe}".strip() or "as asked"


def _outcome(item: Alternative) -> str:
    if item.recipe.name == AUTO:
        return f"the mix closest to float that fits, from about {_size(item.size)}"
    return f"about {_size(item.size)}" + (f"; {item.recipe.description}" if item.is_other_recipe else "")


def budget_warnings(max_size: int | None, expected: int) -> Iterator[str]:
    if max_size is not None and expected > max_size:
        yield f"The device's files were estimated at {_size(expected)}, close to the --max-size of {_size(max_size)}."


def _size(count: int) -> str:
    return f"{count / 1e6:,.1f} MB" if count >= 1e6 else f"{count:,} bytes"
