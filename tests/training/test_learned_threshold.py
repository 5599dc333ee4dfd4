import pytest
import torch

import torchlr
from torchlr import ops
from torchlr.solvers import IALM, ConvolutionalThreshold


def perturbed(**options):
    prox = ConvolutionalThreshold(**options)
    for index, parameter in enumerate(prox.parameters()):
        parameter.data = 0.1 * ops.random.normal(parameter.shape, parameter, index)
    return prox


@pytest.mark.parametrize("frame_shape", [(12, 15), (3, 6, 10), (1, 180)])
@pytest.mark.parametrize("masked", [False, True])
def test_it_starts_as_soft_thresholding(frame_shape, masked):
    matrix = torchlr.data.planted_matrix(2, 180, 9, dtype=torch.float64).matrix
    mask = ops.random.uniform(matrix.shape, matrix, 0) < 0.8 if masked else None
    learned = IALM(sparse_prox=ConvolutionalThreshold(layers=2, cells=5)).unroll(6)
    expected = IALM().unroll(6)(matrix, mask)
    assert expected.sparse.any()
    torch.testing.assert_close(learned(matrix, mask, frame_shape)[:2], expected[:2])


def test_it_only_shrinks_and_its_gradient_is_exact():
    prox = perturbed(cells=2).double()
    x = ops.random.normal((2, 12, 3), prox.detachment, 1).requires_grad_()
    threshold = torch.tensor([0.3, 0.6]).double().view(2, 1, 1).requires_grad_()
    shrunk = prox(x, threshold, (4, 3))
    assert ((shrunk * x >= 0) & (shrunk.abs() < x.abs())).all()
    assert not torch.allclose(shrunk, ops.soft_threshold(x, threshold), atol=1e-3)
    assert torch.autograd.gradcheck(lambda *inputs: prox(*inputs, (4, 3)), (x, threshold))


def test_it_needs_the_frame_shape():
    with pytest.raises(ValueError, match="frame_shape"):
        IALM(sparse_prox=ConvolutionalThreshold())(torch.ones(12, 3))
