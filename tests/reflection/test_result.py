import pytest
import torch

from torchlr.data import reflection_scene
from torchlr.reflection.result import Separation


@pytest.fixture
def batch():
    """The true answer to a scene, with one pixel of one view spoilt."""
    scene = reflection_scene(0, (40, 48), 3, motion=2, non_planarity=0, hand_held=False, noise=0)
    scene.views[0, :, 20, 20] += 0.5
    views, *layers_and_warps, gains = (part[None] for part in scene)
    return Separation(*layers_and_warps, torch.tensor([True]), torch.ones(1, 3) > 0, views, gains)


def test_the_parts_sum_to_the_views_and_the_outlier_is_sparse(batch):
    torch.testing.assert_close(batch.render() + batch.sparse + batch.noise, batch.views)
    inside = batch[0].sparse[..., 4:-4]
    assert inside.count_nonzero() == 3
    assert inside[0, :, 20, 16].min() > 0.45


def test_each_layer_owns_its_edges(batch):
    out = batch[0]
    strong = out.background.diff(dim=-1).abs() > 0.15
    assert out.background_edge_weights[1, :, 0, :, :-1][strong].median() == 0
    assert out.reflection_edge_weights[1, :, 0, :, :-1][strong].median() == 5


def test_only_a_batch_can_be_indexed(batch):
    assert batch[0].background_warp.shape == (3,)
    with pytest.raises(TypeError, match="batch"):
        batch[0][0]
