"""The fitted rotation, against the fixed one."""

import torch

from qexport import plan_export
from qexport.models.sections import Decoder, projections
from qexport.quant_recipes.recipe import WeightFormat, find_recipe
from qexport.quantize.quantizer import prepared_for_rounding
from qexport.quantize.rotation import fitted_rotation
from qexport.quantize.rounding import round_weight

from support.checkpoints import make_model
from support.pipeline import CONTEXT, quiet


def test_it_is_orthogonal_and_four_bits_lose_less_under_it():
    decoder = Decoder(make_model(), CONTEXT)
    rotation = fitted_rotation(decoder, quiet)
    torch.testing.assert_close(rotation @ rotation.T, torch.eye(decoder.width), rtol=0, atol=1e-6)

    def lost(rotation):
        layer = prepared_for_rounding(decoder, "layers.1", recipe=find_recipe("16a4w"), rotation=rotation)
        matrices = [projection.matrix for projection in projections(layer).values()]
        return sum((round_weight(own, WeightFormat(bits=4)).dequantize() - own).square().sum() for own in matrices)

    assert lost(rotation) < 0.9 * lost(None)


def test_only_four_bits_are_worth_fitting_it(checkpoint):
    fitted = {name: plan_export(checkpoint, "SM8550", recipe=name).fits_rotation for name in ("16a4w", "auto", "16a8w")}
    assert fitted == {"16a4w": True, "auto": True, "16a8w": False}
