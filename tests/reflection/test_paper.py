import numpy as np
import pytest
import torch
from torch.testing import assert_close

from torchlr.core import Layer
from torchlr.data import reflection_scene
from torchlr.metrics import ncc
from torchlr.ops import FlowWarp, HomographyWarp, SplineWarp
from torchlr.reflection.paper import PaperCLORD
from torchlr.reflection.paper.matching import fit_warp, moves_with
from torchlr.reflection.paper.rank_one import LayerProblem, LayerState, RankOneALM


def small_scene(seed=0, size=(24, 32), views=3):
    scene = reflection_scene(seed, size, views, motion=3)
    return scene, (scene.background_warp, scene.reflection_warp)


def shrink(x, threshold):
    return np.sign(x) * np.maximum(np.abs(x) - threshold, 0)


def test_one_step_equals_algorithm_2_with_dense_matrices():
    n, h, w = 3, 4, 5
    rng, m = np.random.default_rng(0), h * w
    F, B, N, Y1, Y2 = rng.normal(size=(5, m, n))
    Y3, W = rng.normal(size=(2 * m, n)), rng.choice([0.0, 1, 5], (2 * m, n))
    across, down = (np.roll(np.eye(side), 1, axis=1) - np.eye(side) for side in (w, h))
    D = np.vstack([np.kron(np.eye(h), across), np.kron(down, np.eye(w))])

    def images(matrix):
        return torch.tensor(matrix.T).reshape(1, n, -1, h, w).squeeze(2)

    state = LayerState(*map(images, (B, 0 * B, 0 * B, N, 0 * Y3, D @ B, Y1, Y2, Y3)))
    after = RankOneALM().step(LayerProblem(images(F), images(W)), state, Layer(2, {}))

    lambda1, lambda2, lambda3, mu = np.array([50, 2000, 10, 20 * 1.2**2]) / np.sqrt(m)
    U, S, Vt = np.linalg.svd(B + Y2 / mu)
    A = S[0] * np.outer(U[:, 0], Vt[0])
    E = shrink(F - B - N + Y1 / mu, lambda1 / mu)
    C = shrink(D @ B + Y3 / mu, lambda3 * W / mu)
    N = mu / (lambda2 + mu) * (F - B - E + Y1 / mu)
    T = F - E - N + Y1 / mu + A - Y2 / mu + D.T @ (C - Y3 / mu)
    B = np.linalg.solve(D.T @ D + 2 * np.eye(m), T)
    multipliers = Y1 + mu * (F - B - E - N), Y2 + mu * (B - A), Y3 + mu * (D @ B - C)
    assert 0 < np.count_nonzero(E) < E.size
    assert_close(tuple(after), tuple(map(images, (B, A, E, N, C, D @ B, *multipliers))))


def test_algorithm_2_recovers_a_rank_one_layer_under_gross_errors():
    truth = small_scene()[0].background[0] * torch.linspace(0.9, 1.1, 5).view(1, 5, 1, 1)
    errors = torch.rand(truth.shape, generator=torch.Generator().manual_seed(0)) < 0.03
    problem = LayerProblem(truth + 0.5 * errors, torch.zeros(1, 5, 2, 24, 32))
    run = RankOneALM().run(problem, LayerState.zeros(problem))
    assert run.converged
    assert (run.state.layer - truth).abs().mean() < 0.003
    assert torch.equal(run.state.sparse > 0.25, errors)


def test_planted_layers_and_warps_are_recovered_from_the_views_alone():
    scene = reflection_scene(0, (144, 192), 4, motion=7)
    state = torch.get_rng_state()
    out = PaperCLORD(rounds=1)(scene.views)
    assert torch.equal(state, torch.get_rng_state())
    assert out.separated
    assert out.matched.all()
    assert ncc(scene.views[2], scene.background) < 0.91
    assert ncc(out.background, scene.background) > 0.96
    assert ncc(out.reflection, scene.reflection) > 0.88
    assert (out.background_warp.flow() - scene.background_warp.flow()).abs().mean() < 0.5
    assert (out.reflection_warp.flow() - scene.reflection_warp.flow()).abs().mean() < 0.5


def test_one_motion_and_unrelated_views_are_flagged_per_item():
    plain = reflection_scene(0, (96, 128), 3, strength=0, motion=0).views
    stranger = reflection_scene(1, (96, 128), strength=1).views[0]
    views = torch.stack([plain, torch.stack([stranger, plain[1], plain[1]]), 0 * plain])
    out = PaperCLORD(rounds=1).unroll(2)(views.requires_grad_())
    assert out.separated.tolist() == [False] * 3
    assert out.aligned.tolist() == [[True, True, True], [False, True, True], [False, True, False]]
    assert out.matched[:, :, 1].tolist() == [[False, True, False]] * 3
    assert torch.equal(out.background, views[:, 1])
    assert not out.reflection.any()
    out.background.sum().backward()
    assert views.grad.isfinite().all()


def test_sequential_ransac_picks_a_homography_a_spline_or_nothing():
    points = 200 * torch.rand(3, 60, 2, generator=torch.Generator().manual_seed(0))
    left, right = points[0] * torch.tensor([0.4, 1]), points[1] * torch.tensor([0.4, 1])
    right[:, 0] += 120
    near, far = torch.stack([left, left + 3], 1), torch.stack([right, right - 9], 1)
    chance = torch.stack([points[2], points[2].roll(1, 0)], 1)[:30]
    assert fit_warp(chance, (200, 200)) is None
    plane = fit_warp(torch.cat([near, chance]), (200, 200))
    assert isinstance(plane, HomographyWarp)
    assert moves_with(torch.cat([near, far]), plane.flow()).tolist() == [True] * 60 + [False] * 60
    surface = fit_warp(torch.cat([near, far, chance]), (200, 200))
    assert isinstance(surface, SplineWarp)
    assert moves_with(torch.cat([near, far]), surface.flow()).all()


def test_a_batch_equals_its_items_and_channels_are_independent():
    scenes, warps = zip(small_scene(0), small_scene(1), strict=True)
    stacked = tuple(FlowWarp.stack(pair) for pair in zip(*warps, strict=True))
    model = PaperCLORD(rounds=2)
    batch = model(torch.stack([scene.views for scene in scenes]), warps=stacked, keep_iterates=True)
    green = model(scenes[1].views[:, 1:2], warps=warps[1])
    assert_close(batch.background[1, 1:2], green.background, atol=1e-4, rtol=0)
    assert len(batch.iterates) == 2
    assert torch.equal(batch.iterates[-1].reflection, batch.reflection)


def test_untrained_layers_equal_iterations_and_training_lowers_a_loss():
    scene, warps = small_scene()
    net = PaperCLORD(rounds=1).unroll(4)
    fixed = PaperCLORD(rounds=1, max_iterations=4, tolerance=0)
    assert_close(*(model(scene.views, warps=warps).background for model in (net, fixed)))
    optimiser, losses = torch.optim.SGD(net.parameters(), 30), []
    for _ in range(4):
        optimiser.zero_grad()
        loss = (net(scene.views, warps=warps).reflection - scene.reflection).square().mean()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    assert losses[-1] < 0.95 * losses[0]
    assert net.log_gains["penalty"].grad.view(2, 4).any(1).all()


def test_gradients_to_views_and_warps_match_finite_differences():
    generator = torch.Generator().manual_seed(0)
    views = torch.rand(3, 1, 8, 9, dtype=torch.float64, generator=generator)
    shifts = torch.randn(2, 3, 2, dtype=torch.float64, generator=generator)
    net = PaperCLORD(rounds=1, edge_softness=0.3).unroll(3)

    def layers(views, shifts):
        out = net(views, warps=[HomographyWarp.translation(x, (8, 9)) for x in shifts])
        return out.background, out.reflection

    inputs = views.requires_grad_(), shifts.requires_grad_()
    assert torch.autograd.gradcheck(layers, inputs, fast_mode=True)


@pytest.mark.parametrize(
    ("count", "options", "cause"),
    [
        (1, {}, "at least 2 views"),
        (3, {"reference": 3}, "one of the 3 views"),
        (2, {"warps": small_scene()[1]}, r"shape \(2,\)"),
        (3, {"warps": small_scene()[1][0]}, "two torchlr.ops.Warp"),
    ],
)
def test_bad_arguments_name_their_cause(count, options, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        PaperCLORD()(torch.zeros(count, 3, 24, 32), **options)
