import pytest
import torch

from torchlr.data import reflection_scene
from torchlr.ops import HomographyWarp
from torchlr.reflection import ParallaxMotion
from torchlr.reflection.filters import blur
from torchlr.reflection.motion.peeling import Peeler
from torchlr.reflection.motion.verdict import _strengths

SIZE = (96, 128)


def estimate(views, reference=2):
    return ParallaxMotion()(views[None], reference)


def error(found, true):
    return (found.flow(SIZE) - true.flow(SIZE)).norm(dim=-3).median()


@pytest.mark.parametrize(
    "options",
    [
        {"seed": 0},
        {"seed": 1, "hand_held": False, "depth_edges": True, "non_planarity": (0.4, 0)},
        {"seed": 2, "views": 12},
        {"seed": 3, "strength": 0.1, "jpeg_quality": 95},
    ],
)
def test_finds_both_planted_motions(options):
    scene = reflection_scene(size=SIZE, motion=8, **options)
    motion = estimate(scene.views, len(scene.views) // 2)
    assert motion.separated.all()
    assert motion.aligned.all()
    assert error(motion.background, scene.background_warp) < 0.3
    assert error(motion.reflection, scene.reflection_warp) < 0.6


def test_follows_a_fifth_of_the_frame_with_rotation():
    wide = reflection_scene(4, (192, 256), motion=8, hand_held=False)
    angles = torch.tensor([0.15, -0.08, 0, 0.05, -0.12])
    cos, sin = angles.cos(), angles.sin()
    turn = torch.stack([cos, -sin, sin, cos], 1).view(5, 2, 2)
    centre = torch.tensor([127.5, 95.5])
    shifts = torch.tensor([[24.0, 0], [-10, 18], [0, 0], [12, -16], [-24, -5]])
    matrix = torch.eye(3).repeat(5, 1, 1)
    matrix[:, :2, :2], matrix[:, :2, 2] = turn, centre - turn @ centre + shifts
    camera = HomographyWarp(matrix, (192, 256))
    crop = ..., slice(48, -48), slice(64, -64)
    motion = estimate(camera.to_views(wide.views)[crop])
    flow = wide.background_warp.flow((192, 256))
    true = flow + wide.background_warp.to_layer(camera.flow())
    assert motion.separated.all()
    assert motion.aligned.all()
    assert (motion.background.flow() - true[crop]).norm(dim=2).median() < 0.5


def test_the_stronger_layer_is_the_background():
    scene = reflection_scene(0, SIZE, motion=8, strength=0.8)
    assert error(estimate(scene.views).background, scene.reflection_warp) < 0.3


def test_the_layer_that_is_found_first_is_not_favoured():
    scene = reflection_scene(0, SIZE, motion=8, strength=0.5)
    band = blur(scene.views, 1.6) - blur(scene.views, 5)
    one, other = (Peeler(warp) for warp in (scene.background_warp, scene.reflection_warp))
    torch.testing.assert_close(_strengths(band, one, other), _strengths(band, other, one).flip(0))


def test_bright_glints_do_not_make_a_reflection_the_background():
    size = (128, 160)
    scene = reflection_scene(0, size, motion=8, strength=0.15)
    dots = torch.rand(1, *size, generator=torch.Generator().manual_seed(0)) > 0.997
    glints = scene.reflection_warp.to_views((9 * blur(dots.float(), 1.2)).clamp(0, 1))
    found = estimate(0.6 * scene.views + 0.5 * glints).background.flow(size)[0]
    assert (found - scene.background_warp.flow()).abs().mean() < 0.3


@pytest.mark.parametrize(
    "options",
    [
        {"strength": 0},
        {"strength": 0, "depth_edges": True, "non_planarity": 0.8},
        {"distance_ratio": 1, "non_planarity": 0},
    ],
)
def test_one_motion_is_not_a_separation(options):
    motion = estimate(reflection_scene(5, SIZE, motion=8, **options).views)
    assert motion.aligned.all()
    assert not motion.separated.any()


def test_leaves_the_global_random_state_alone_and_repeats():
    views = reflection_scene(0, SIZE, 3).views
    before = torch.get_rng_state()
    first, second = estimate(views, 1), estimate(views, 1)
    assert torch.equal(before, torch.get_rng_state())
    assert torch.equal(first.reflection.flow(), second.reflection.flow())
