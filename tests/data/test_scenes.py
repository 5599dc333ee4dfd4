import pytest
import torch

from torchlr.data import reflection_scene
from torchlr.ops.flow import lands_inside

SIZE = (61, 80)


def test_a_seed_fixes_the_scene_and_leaves_the_global_state():
    state = torch.get_rng_state()
    first, again, other = (reflection_scene(seed, SIZE).views for seed in (3, 3, 4))
    assert torch.equal(first, again)
    assert not torch.allclose(first, other, atol=0.1)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    "options", [{}, {"views": 2}, {"hand_held": False}, {"depth_edges": True, "non_planarity": 0.5}]
)
def test_the_known_layers_and_warps_explain_the_views(options):
    scene = reflection_scene(0, SIZE, noise=0, exposure=0.05, **options)
    back, front = scene.background_warp, scene.reflection_warp
    mixed = back.to_views(scene.background, "bicubic") + front.to_views(scene.reflection, "bicubic")
    covered = lands_inside(back.backward) & lands_inside(front.backward)
    assert ((scene.gains * mixed - scene.views).abs() * covered).mean() < 0.008
    assert (scene.views - scene.views[len(scene.views) // 2]).abs().mean() > 0.025


def test_motion_is_the_offset_divided_by_the_depth():
    scene = reflection_scene(
        0, SIZE, motion=4, distance_ratio=0.8, non_planarity=(1, 0), hand_held=False
    )
    back, front = scene.background_warp.flow()[-1], scene.reflection_warp.flow()[-1]
    assert front[0].allclose(torch.tensor(5.0), atol=1e-3)
    assert 2 <= back[0].min() < 2.6 < 3.2 < back[0].max() <= 4
    assert back[1].abs().max() < 1e-3


def test_photos_become_the_layers():
    photos = torch.ones(1, 30, 20), torch.full((200, 300, 3), 51, dtype=torch.uint8)
    scene = reflection_scene(0, SIZE, photos=photos, strength=0.25)
    assert scene.background.allclose(torch.full((3, *SIZE), 0.75))
    assert scene.reflection.allclose(torch.full((3, *SIZE), 0.05))


def test_noise_and_compression_degrade_the_views():
    clean = reflection_scene(0, SIZE, noise=0).views
    assert (reflection_scene(0, SIZE, noise=0.02).views - clean).std() == pytest.approx(0.02, 0.05)
    errors = [(reflection_scene(0, SIZE, jpeg_quality=q).views - clean).std() for q in (95, 30)]
    assert 0.005 < errors[0] < errors[1] < 0.1


@pytest.mark.parametrize("options", [{"views": 1}, {"distance_ratio": 0}, {"photos": []}])
def test_impossible_scenes_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        reflection_scene(**options)
