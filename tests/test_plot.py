import pytest
from matplotlib import pyplot as plt

from torchlr import plot
from torchlr.data import planted_matrix
from torchlr.solvers import IALM


def teardown_function():
    plt.close("all")


def test_decomposition_shows_the_chosen_frame():
    out = IALM()(planted_matrix(2, 12, 9).matrix)
    shown = plot.decomposition(out, (4, 3), frame=5, item=1).axes[1].images[0].get_array()
    assert (shown == out.low_rank[1, :, 5].reshape(4, 3).numpy()).all()


def test_convergence_draws_each_iteration():
    planted = planted_matrix(12, 9)
    out = IALM().unroll(4)(planted.matrix, keep_iterates=True)
    residual, _, error = plot.convergence(out, planted.low_rank).axes[0].lines
    assert residual.get_ydata()[-1] == out.residual
    assert len(error.get_ydata()) == 4
    with pytest.raises(ValueError, match="keep_iterates"):
        plot.convergence(IALM()(planted.matrix))


def test_schedule_draws_each_gain():
    lines = plot.schedule(IALM().unroll(3)).axes[0].lines[:-1]
    assert [line.get_label() for line in lines] == list(IALM.learnable)
    with pytest.raises(ValueError, match="unroll"):
        plot.schedule(IALM())
