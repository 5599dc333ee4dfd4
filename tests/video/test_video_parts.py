import pytest
import torch
import torch.nn.functional as F

from torchlr.data import synthetic_clip
from torchlr.ops.warp import AffineWarp
from torchlr.video import background, camera, colour, filters


@pytest.fixture
def images():
    return torch.rand(2, 3, 12, 18, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("factor", [2, 3])
def test_filters_equal_torch(images, factor):
    size = 12 * factor, 18 * factor
    large = F.interpolate(images, size, mode="bilinear")
    assert torch.allclose(filters.enlarge(images, factor, size), large, atol=1e-6)
    assert torch.allclose(filters.shrink(images, factor), F.avg_pool2d(images, factor))
    widest = F.max_pool2d(images, 2 * factor + 1, 1, factor)
    assert torch.equal(filters.dilate(images, factor), widest)
    assert torch.equal(filters.erode(-images, factor), -widest)


def test_even_enlargement_is_repeated_doubling(images):
    large = images
    for factor in (2, 2, 3):
        large = F.interpolate(large, scale_factor=factor, mode="bilinear")
    assert torch.allclose(
        filters.enlarge(images, 12, (140, 213)), large[..., :140, :213], atol=1e-6
    )


def test_blur_is_binomial():
    taps = torch.tensor([0, 1, 4, 6, 4, 1, 0]) / 16
    assert torch.allclose(filters.blur(F.pad(torch.ones(1, 1), (3,) * 4), 2), taps.outer(taps))


def test_sorting_network_equals_a_sort():
    for count in range(1, 20):
        stack = torch.rand(count, 200)
        found = torch.stack([filters.ranked(stack, rank) for rank in range(count)])
        assert torch.equal(found, stack.sort(0).values)


def test_regions_follow_a_winding_shape():
    mask = torch.zeros(9, 9)
    mask[0], mask[:, 8], mask[8], mask[2:, 0], mask[3:5, 3:6] = 1, 1, 1, 1, 1
    labels = filters.label_regions(mask)
    assert labels.unique(return_counts=True)[1].tolist() == [44, 6, 31]


def test_colours_come_back(images):
    assert torch.allclose(colour.to_rgb(colour.to_opponent(images)), images, atol=1e-6)


def test_regression_meets_its_normal_equations(images):
    courses, frames = torch.randn(10, 3).double(), images.repeat(5, 1, 1, 1).double()
    weights = torch.rand(10, 1, 12, 18).double()
    patterns = background._regress(courses, frames, weights)
    error = weights * (frames - torch.einsum("kr,rchw->kchw", courses, patterns))
    ridge = torch.tensor([0.05, 0.3, 0.3]).view(3, 1, 1, 1)
    assert torch.allclose(torch.einsum("kr,kchw->rchw", courses, error), ridge * patterns)


def test_zoom_and_roll_are_recovered_to_a_fraction_of_a_pixel():
    scene = synthetic_clip(length=1, size=(60, 80)).background.mean(1, keepdim=True)
    step = torch.tensor([[0.994, 0.002, 0.003], [-0.002, 0.994, 0], [0, 0, 1]])
    inverses = torch.stack([step.matrix_power(t) for t in range(32)])
    frames = AffineWarp(inverses, (60, 80)).to_layer(scene, "bicubic")
    poses, _ = camera.follow(frames, None)
    assert 40 * camera.displacement(poses @ inverses).max() < 0.5


@pytest.mark.parametrize("size", [(12, 18), (7, 30)])
def test_affine_warp_equals_torch_and_its_own_flow_at_any_output_size(images, size):
    matrix = torch.tensor([[0.9, 0.2, 0.31], [-0.1, 1.1, 0.02], [0, 0, 1]]).expand(2, 3, 3)
    grid = F.affine_grid(matrix[:, :2], [2, 3, *size], align_corners=False)
    expected = F.grid_sample(images, grid, padding_mode="border", align_corners=False)
    affine = AffineWarp(matrix, size)
    for warp in (affine, affine.dense()):
        assert torch.allclose(warp.to_layer(images, size=size), expected, atol=1e-5)
        assert torch.equal(warp.valid()[:, 0], grid.abs().amax(-1) <= 1)


def test_still_camera_has_equal_poses_behind_a_large_object():
    frames = synthetic_clip(length=1, size=(60, 80)).background[:, :1].repeat(16, 1, 1, 1)
    pattern = filters.blur(torch.rand(60, 36, generator=torch.Generator().manual_seed(0)), 1)
    for left, frame in enumerate(frames):
        frame[..., left : left + 36] = pattern
    assert (camera.follow(frames, None)[0] == torch.eye(3)).all()
