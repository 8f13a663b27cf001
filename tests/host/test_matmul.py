import pytest
import torch

from qexport.host.matmul import add_matmul, linear

VIEWS = {
    "whole": lambda matrix: matrix,
    "transposed": lambda matrix: matrix.T,
    "columns": lambda matrix: matrix[:, :24],
    "columns transposed": lambda matrix: matrix[:, :24].T,
    "every other row": lambda matrix: matrix[::2],
    "one row": lambda matrix: matrix[:1, :24],
    "one column": lambda matrix: matrix[:, :1],
    "one column transposed": lambda matrix: matrix[:, :1].T,
    "repeated row": lambda matrix: matrix[:1].expand(8, -1),
}


@pytest.fixture(params=VIEWS.values(), ids=VIEWS)
def view(request, monkeypatch):
    monkeypatch.setattr("qexport.host.matmul.USE_ONEDNN", True)
    return request.param(torch.randn(48, 64, generator=torch.Generator().manual_seed(0)))


def kernels_of(work, capfd):
    """oneDNN's own log names the kernel of each product."""
    with torch.backends.mkldnn.verbose(torch.backends.mkldnn.VERBOSE_ON):
        result = work()
    lines = capfd.readouterr().out.splitlines()
    return result, [line.split(",")[6] for line in lines if ",exec,cpu,inner_product," in line]


def test_any_view_of_a_matrix_gets_a_fast_kernel(view, capfd):
    states = torch.randn(1, 16, view.shape[1])
    result, (kernel,) = kernels_of(lambda: linear(states, view), capfd)
    assert not kernel.startswith("ref")
    torch.testing.assert_close(result, (states.double() @ view.double().T).float(), atol=1e-4, rtol=0)


def test_the_panel_of_a_hessian_gets_a_fast_kernel(view, capfd):
    total = torch.ones(view.shape[1], view.shape[1])
    _, (kernel,) = kernels_of(lambda: add_matmul(total, view, view), capfd)
    assert not kernel.startswith("ref")
    torch.testing.assert_close(total, 1 + (view.double().T @ view.double()).float(), atol=1e-4, rtol=0)
