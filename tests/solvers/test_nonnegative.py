import pytest
import torch

from torchlr import get_solver

NAMES = ["mahnmf", "xray", "ranmf"]


def separable(rows=80, columns=60, rank=3, outliers=0.05):
    """Its first `rank` rows are pure, and the others mix them."""
    generator = torch.Generator().manual_seed(0)
    left, right, place, size = (
        torch.rand(shape, generator=generator)
        for shape in [(rows, rank), (rank, columns), (rows, columns), (rows, columns)]
    )
    left[:rank] = torch.eye(rank)
    truth = left @ right**2
    return truth + 3 * size * (place < outliers), truth


@pytest.mark.parametrize("name", NAMES)
def test_recovers_non_negative_factors(name):
    matrix, truth = separable()
    out = get_solver(name, rank=3)(matrix)
    assert (out.low_rank - truth).norm() < 0.01 * truth.norm()
    assert all(factor.min() >= 0 for factor in out.state.variables.factors)


@pytest.mark.parametrize("name", NAMES)
def test_refuses_negative_input(name):
    with pytest.raises(ValueError, match=r"non-negative matrix.*-2"):
        get_solver(name)(torch.tensor([[1.0, -2.0], [3.0, 4.0]]))


@pytest.mark.parametrize(("robust", "outliers"), [(False, 0.0), (True, 0.0), (True, 0.05)])
def test_xray_finds_the_pure_rows(robust, outliers):
    matrix, truth = separable(outliers=outliers)
    solver = get_solver("xray", rank=3, robust=robust, refit=False)
    out = solver(matrix)
    assert sorted(solver.anchors(out).tolist()) == [0, 1, 2]
    assert (out.low_rank - truth).norm() < 0.01 * truth.norm()


def test_ranmf_tolerates_a_generous_rank():
    matrix, truth = separable()
    out = get_solver("ranmf", rank=8)(matrix)
    assert (out.low_rank - truth).norm() < 0.04 * truth.norm()
    assert out.state.variables.factors.right.max() <= 1
