import itertools

import pytest
import torch

from torchlr import get_solver
from torchlr.data import planted_matrix
from torchlr.ops import mrf


def error(estimate, truth):
    return float((estimate - truth).norm() / truth.norm())


def gaussian(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def test_the_relaxed_cut_is_the_minimum_cut():
    evidence, smoothness = 1.5 * gaussian(3, 4, 30).double(), 0.5
    labels = mrf.relaxed_cut(evidence, smoothness, mrf.no_flows(evidence), sweeps=200)[0]
    every = torch.tensor(list(itertools.product((0.0, 1.0), repeat=12))).view(-1, 3, 4, 1)
    cut = sum(every.diff(dim=dim).abs().sum((1, 2)) for dim in (1, 2))
    best = (smoothness * cut - (every * evidence).sum((1, 2))).argmin(0)
    assert torch.equal(labels > 0.5, every[best, ..., 0].permute(1, 2, 0) > 0)


@pytest.mark.parametrize("channels", [1, 3])
def test_decolor_labels_an_object_whole_despite_its_holes(channels):
    shape = (channels, 20, 24)
    clean = (1 + 0.2 * gaussian(*shape, 1)) * torch.linspace(0.9, 1.1, 30)
    inside, contrast = torch.zeros(2, *shape, 30)
    for time in range(30):
        left = 3 * time % 19
        inside[:, 6:12, left : left + 6, time] = 1
        contrast[:, 6:12, left : left + 6, time] = 0.6
        contrast[:, 8, left + 2, time] = 0.01
    frames = clean + contrast + 0.005 * gaussian(*shape, 30, seed=1)
    out = get_solver("decolor")(frames.flatten(0, 2), frame_shape=shape)
    assert torch.equal(out.sparse != 0, inside.flatten(0, 2) > 0)
    assert error(out.low_rank, clean.flatten(0, 2)) < 0.01


@pytest.mark.parametrize("name", ["decolor", "lpcp"])
def test_recovers_a_planted_matrix_with_missing_entries(name):
    planted, mask = planted_matrix(100, 80, rank=3), gaussian(100, 80, seed=1) < 1.2
    assert error(get_solver(name)(planted.matrix, mask).low_rank, planted.low_rank) < 0.03


def test_lpcp_follows_a_pan():
    place = torch.linspace(0, 30, 200)[:, None] - torch.linspace(0, 6, 120)
    clean = (2 * place.sin()).exp() + (2.3 * place).cos()
    matrix = clean + planted_matrix(200, 120, outliers=0.02, magnitude=2).sparse
    assert error(get_solver("lpcp")(matrix).low_rank, clean) < 0.015


@pytest.mark.parametrize("noise", [0.0, 0.02])
def test_outlier_pursuit_finds_the_outlying_columns(noise):
    clean = planted_matrix(60, 100, rank=2).low_rank
    matrix = clean + noise * gaussian(60, 100, seed=1)
    matrix[:, :10] = 3 * gaussian(60, 10, seed=2)
    out = get_solver("outlier-pursuit", noise=noise)(matrix)
    assert torch.equal(out.sparse.norm(dim=0) > 1, torch.arange(100) < 10)
    assert error(out.low_rank[:, 10:], clean[:, 10:]) < 1e-3 + noise
    assert out.noise.std() == pytest.approx(noise, abs=2e-3)


def test_dmd_separates_slow_modes_from_oscillations():
    shapes, time = gaussian(50, 3), torch.arange(60.0)
    slow = shapes[:, :1] * 0.995**time
    waves = shapes[:, 1:] @ torch.stack([(0.4 * time).cos(), (0.4 * time).sin()])
    assert error(get_solver("dmd")(slow + waves).low_rank, slow) < 1e-3
