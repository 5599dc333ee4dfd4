import pytest
import torch

import torchlr
from torchlr.data import reflection_scene
from torchlr.data.bursts import burst
from torchlr.metrics import ncc
from torchlr.ops import HomographyWarp
from torchlr.reflection import ShadingCorrection
from torchlr.reflection.filters import resize
from torchlr.reflection.level import build_level
from torchlr.reflection.shading import sketch
from torchlr.reflection.waves import CELLS, fit_waves, to_cells

SIZE = (96, 128)
NO_OFFSET = torch.zeros(1, 5, 3, 1, 1)


def planted(turn=lambda x: x, swap=lambda x: x):
    """A clean level, and layers between which known shading was misplaced."""
    scene = reflection_scene(1, SIZE, motion=10, non_planarity=0, exposure=0, noise=0)
    order = [2, 3, 4, 0, 1]
    warps = (
        torchlr.ops.FlowWarp(*(turn(swap(w.flow()[None, order])) for w in (warp, warp.inverse())))
        for warp in scene[3:5]
    )
    level = build_level(turn(scene.views[None, order]), *warps, torch.ones(1, 5))
    y, x = torch.meshgrid(*(torch.linspace(-1, 1, side) for side in SIZE), indexing="ij")
    misplaced = 0.03 * (x - x * y + y * y)
    layers = torch.stack([scene.background + misplaced, scene.reflection - misplaced])[None]
    return level, turn(layers), misplaced


def switched_on():
    torch.manual_seed(0)
    shading = ShadingCorrection(width=4)
    torch.nn.init.normal_(shading.head.weight, std=0.1)
    return shading


def test_the_trusting_fit_finds_shading_that_was_put_in_the_wrong_layer():
    level, layers, misplaced = planted()
    fit = fit_waves(to_cells(level, layers), NO_OFFSET).shadings[0, :, 0]
    error = fit - resize(misplaced[None], (CELLS, CELLS))
    assert error.std((1, 2)).mean() < 0.3 * misplaced.std()


def test_a_veil_in_one_view_is_noticed():
    level, layers, _ = planted()
    veiled = level._replace(views=level.views + 0.02 * torch.eye(5)[1].view(5, 1, 1, 1))
    clean, flawed = (fit_waves(to_cells(x, layers), NO_OFFSET).veil for x in (level, veiled))
    assert flawed > 2 * clean


def test_transposing_a_sketch_equals_sketching_the_transposed_burst():
    first, second = (
        sketch(to_cells(level, layers), layers, NO_OFFSET)
        for level, layers, _ in (planted(), planted(lambda x: x.mT, lambda x: x.flip(2)))
    )
    torch.testing.assert_close(first.transposed(), second, atol=0.05, rtol=0)


def test_batch_items_do_not_mix():
    scenes = [reflection_scene(seed, (32, 40), motion=5) for seed in (0, 1)]
    views, warps = torch.stack([scene.views for scene in scenes]), scenes[0][3:5]
    net = torchlr.CLORD(shading=switched_on()).unroll(2)
    alone = torch.stack([net(one, warps=warps).reflection for one in views])
    torch.testing.assert_close(net(views, warps=warps).reflection, alone, atol=1e-3, rtol=0)


@pytest.mark.parametrize("shape", [(2, 1, 8, 8), (3, 3, 8, 300), (3, 3, 300, 8), (9, 2, 24, 24)])
@pytest.mark.parametrize("content", [torch.zeros, torch.ones, torch.rand])
@pytest.mark.parametrize("step", [0.0, 2.0, 1000.0])
def test_degenerate_bursts_give_finite_layers_and_gradients(shape, content, step):
    net, views = torchlr.CLORD(shading=switched_on()).unroll(1), content(shape).requires_grad_()
    shifts = step * torch.arange(shape[0])[:, None] * torch.tensor([1.0, 0.0])
    out = net(views, warps=tuple(HomographyWarp.translation(s * shifts, shape[2:]) for s in (0, 1)))
    out.reflection.square().sum().backward()
    assert all(x.isfinite().all() for x in (out.background, out.reflection, out.gains, views.grad))


@pytest.mark.parametrize("seed", range(3))
def test_training_bursts_repeat_and_hold_their_background(seed):
    scene = burst([], seed)
    assert torch.equal(scene.views, burst([], seed).views)
    assert ncc(scene.views[len(scene.views) // 2], scene.background) > 0.7
