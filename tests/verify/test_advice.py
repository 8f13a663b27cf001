import pytest

from qexport.quant_recipes.recipe import find_recipe
from qexport.quant_recipes.socs import find_soc
from qexport.verify.advice import advice

from support.checkpoints import make_model
from support.pipeline import kl_from_float, make_recipe, quantize


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("16a4w_block", {}, "8 bits in layers"),
        ("16a8w", {"head": {"bits": 4}}, "an 8-bit head"),
        pytest.param("16a16w", {"kv_bits": 8}, "a 16-bit cache", marks=pytest.mark.slow),
        pytest.param("16a8w", {}, "16-bit weights", marks=pytest.mark.slow),
    ],
)
def test_following_it_lowers_kl(name, changes, words):
    model = make_model()
    before = quantize(model, name, **changes)
    text, file = advice(before.header, make_recipe(name, **changes), find_soc("SM8550"))
    assert words in text and f"--recipe {file}" in text
    after = quantize(model, **find_recipe(file).model_dump())
    assert kl_from_float(after, model) < 0.8 * kl_from_float(before, model)


def test_it_names_nothing_that_the_chip_cannot_run():
    header = quantize(make_model(num_hidden_layers=1), kv_bits=8).header
    text, file = advice(header, make_recipe("16a8w", kv_bits=8), find_soc("SM8450"))
    assert file is None and "--calib" in text
