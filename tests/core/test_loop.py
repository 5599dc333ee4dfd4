from typing import NamedTuple

import pytest
import torch
from torch.testing import assert_close

import torchlr
from torchlr.core import Iterative, register
from torchlr.data import planted_matrix
from torchlr.solvers import IALM


class Guess(NamedTuple):
    root: torch.Tensor


class Heron(Iterative):
    """Square roots: an iteration whose answer and derivative are known."""

    learnable = ("target",)
    stages = 2
    stationary = True

    def step(self, problem, state, layer):
        return Guess((3 * state.root + problem * layer.gain("target") / state.root) / 4)

    def residual(self, problem, before, after):
        return (after.root - before.root).abs()

    def forward(self, squares, **options):
        return self.run(squares, Guess(torch.ones_like(squares)), **options)


def squares():
    return torch.tensor([1.0, 400.0, 4.0], dtype=torch.float64, requires_grad=True)


def test_items_stop_on_their_own():
    x, seen = squares(), []
    run = Heron(tolerance=1e-10)(x, keep_iterates=True, callback=lambda i, r: seen.append(i))
    assert_close(run.state.root, x.sqrt())
    assert run.converged.all()
    assert run.iterations[0] == 1 < run.iterations[2] < run.iterations[1] == len(run.history)
    assert seen == list(range(1, len(run.history) + 1))
    assert_close(torch.autograd.grad(run.state.root.sum(), x)[0][1:], 0.5 / x[1:].sqrt())


def test_the_limit_is_not_convergence():
    assert Heron(max_iterations=3)(squares()).converged.tolist() == [True, False, False]


@pytest.mark.parametrize("backward", ["unrolled", "checkpoint", "truncated", "implicit"])
def test_each_backward_mode_finds_the_true_derivative(backward):
    x, net = squares(), Heron(tolerance=1e-9).unroll(60, True, backward, window=40)
    net(x, stage=1).state.root.sum().backward()
    assert_close(x.grad, 0.5 / x.sqrt())
    assert_close(net.log_gains["target"].grad, torch.tensor([0, 23 / 2]))


def test_a_truncated_gradient_reaches_only_its_window():
    net = Heron().unroll(5, backward="truncated", window=2)
    net(squares()).state.root.sum().backward()
    assert (net.log_gains["target"].grad[:5] != 0).tolist() == [False] * 3 + [True] * 2


def test_deepening_keeps_what_was_learned_and_shares_nothing():
    net = Heron().unroll(2)
    net.log_gains["target"].data = torch.tensor([1.0, 2, 3, 4])
    deeper = net.unroll(3)
    assert deeper.log_gains["target"].tolist() == [1, 2, 2, 3, 4, 4]
    deeper.log_gains["target"].data.zero_()
    assert net.log_gains["target"].tolist() == [1, 2, 3, 4]
    assert all(p.requires_grad for p in deeper.parameters())


def test_progress_shows_only_on_request(capsys):
    Heron()(squares())
    assert capsys.readouterr().err == ""
    Heron()(squares(), progress=True)
    assert "Heron" in capsys.readouterr().err


def test_a_warm_start_continues_exactly():
    matrix = planted_matrix(30, 20).matrix
    first = IALM(max_iterations=4)(matrix)
    second = IALM(max_iterations=4)(matrix, state=first.state)
    assert_close(second.low_rank, IALM(max_iterations=8)(matrix).low_rank)


def test_a_warm_start_on_a_new_matrix_solves_the_new_problem():
    old, new = planted_matrix(80, 60, seed=1), planted_matrix(80, 60, seed=2)
    out = IALM()(new.matrix, state=IALM()(old.matrix).state)
    assert (out.low_rank - new.low_rank).norm() < 1e-3 * new.low_rank.norm()


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: torchlr.get_solver("IALM"), "did you mean ialm"),
        (lambda: register("ialm", family="Basic")(IALM), "belongs to IALM"),
        (lambda: IALM().unroll(0), "layers must be positive"),
        (lambda: IALM().unroll(2, backward="reverse"), "backward must be one of"),
        (lambda: IALM()(torch.ones(4, 3), mask=torch.ones(3, 4)), "does not fit"),
        (lambda: IALM()(torch.ones(4, 3), mask=torch.full((4, 3), 0.5)), "other than 0 and 1"),
        (lambda: IALM()(torch.ones(4, 3), frame_shape=(3, 1)), "one frame per column"),
        (lambda: IALM()(torch.ones(4, 3), state=IALM()(torch.ones(3, 3)).state), "another shape"),
    ],
)
def test_misuse_is_named(call, words):
    with pytest.raises(ValueError, match=words):
        call()


def test_a_job_that_cannot_fit_is_refused_before_it_starts():
    with pytest.raises(MemoryError, match="smaller matrices"):
        IALM()(torch.ones(1, dtype=torch.uint8).expand(10**7, 10**6))
