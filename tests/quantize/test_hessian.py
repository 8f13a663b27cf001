"""The factor in panels, against torch's own algebra in float64."""

import pytest
import torch

from qexport.quantize import hessian
from qexport.quantize.hessian import HessianFactor, add_to_panel, mirror, panels


@pytest.mark.parametrize("block", [None, 16])
@pytest.mark.parametrize("columns", [48, 512, 1168])
def test_the_factor_gives_back_the_damped_hessian(columns, block):
    torch.manual_seed(0)
    inputs, unseen = (torch.randn(700, 40) @ torch.randn(40, columns) + torch.randn(700, columns)).split([690, 10])
    lower = torch.zeros(columns, columns)
    for panel in panels(columns):
        add_to_panel(lower, panel, inputs)
    factor = HessianFactor.from_hessian(mirror(lower), block)

    whole = inputs.double().T @ inputs.double()
    damped = whole + hessian.DAMPING * whole.diagonal().mean() * torch.eye(columns)
    carry, pivots = factor.carry.double(), factor.importance[factor.order].double()
    assert torch.equal(carry, carry.tril()) and (carry.diagonal() == 1).all()
    assert (carry.T * pivots @ carry - damped[factor.order][:, factor.order]).abs().max() < 1e-5 * whole.max()
    reach = (unseen.double()[:, factor.order] @ carry.inverse()).square().sum(1) / pivots.sum()
    torch.testing.assert_close(factor.reach(unseen).double(), reach, rtol=1e-3, atol=0)


def test_a_hessian_that_rounding_made_indefinite_gets_more_damping():
    factor = HessianFactor.from_hessian(torch.tensor([[1.0, 1.1], [1.1, 1.0]]))
    assert factor.carry.isfinite().all() and (factor.importance > 0).all()
