import pytest
import torch
from torch.autograd import gradcheck
from torch.nn.functional import avg_pool2d
from torch.testing import assert_close

from torchlr.ops.flow import pixel_grid
from torchlr.ops.warp import FlowWarp, HomographyWarp, SplineWarp

SIZE = (21, 30)
POINTS = torch.tensor([[1.0, 2], [27, 1], [2, 19], [28, 18], [14, 9]])
KINDS = ["homography", "spline", "forward flow", "backward flow"]


def uniform(*shape, dtype=torch.float32):
    return torch.rand(shape, dtype=dtype, generator=torch.Generator().manual_seed(0))


def translation(kind, shifts):
    if kind == "homography":
        return HomographyWarp.translation(shifts, SIZE)
    if kind == "spline":
        points = POINTS.to(shifts).expand(*shifts.shape[:-1], -1, -1)
        return SplineWarp(points, points + shifts[..., None, :], SIZE)
    flow = shifts[..., None, None].expand(*shifts.shape, *SIZE)
    return FlowWarp(flow) if kind == "forward flow" else FlowWarp(backward=-flow)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("size", [SIZE, (47, 133)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_identity_is_exact(kind, size, dtype):
    warp, views = translation(kind, torch.zeros(2, 2, dtype=dtype)), uniform(2, 3, *size).to(dtype)
    assert torch.equal(warp.to_layer(views), views)
    assert torch.equal(warp.to_views(views), views)
    assert warp.valid(size).all()


@pytest.mark.parametrize("kind", KINDS)
def test_translation_moves_the_layer_and_masks_what_leaves(kind):
    warp, layer = translation(kind, torch.tensor([[3.0, -2.0]])), uniform(3, *SIZE)
    view = warp.to_views(layer)
    assert_close(view[0, :, :-2, 3:], layer[:, 2:, :-3], atol=1e-4, rtol=0)
    assert_close(warp.to_layer(view)[0, :, 2:, :-3], layer[:, 2:, :-3], atol=1e-4, rtol=0)
    seen = torch.zeros(1, 1, *SIZE, dtype=torch.bool)
    seen[..., 2:, :-3] = True
    assert torch.equal(warp.valid(), seen)
    assert torch.equal(warp.inverse().valid(), seen.flip(-2, -1))


@pytest.mark.parametrize("kind", KINDS)
def test_a_batch_equals_its_items(kind):
    warp, layers = translation(kind, 4 * uniform(2, 3, 2)), uniform(2, 1, *SIZE)
    assert warp.shape == (2, 3)
    assert_close(warp.to_views(layers)[1], warp[1].to_views(layers[1]))
    assert_close(warp.flow((42, 90))[1, 2], warp[1][2].flow((42, 90)))


def curved_warps():
    matrix = torch.tensor([[[1.02, 0.03, 1.2], [-0.02, 0.97, 0.4], [5e-4, -4e-4, 1]]])
    spline = SplineWarp(POINTS[None], POINTS + 1.5 * uniform(1, 5, 2), SIZE)
    return [HomographyWarp(matrix, SIZE), spline, FlowWarp(spline.flow())]


@pytest.mark.parametrize("warp", curved_warps())
def test_inverse_undoes_the_warp(warp):
    places = pixel_grid(SIZE, POINTS)
    back = warp.to_layer(warp.to_views(places))[0]
    assert (back - places)[:, 4:-4, 4:-4].abs().max() < 0.05


@pytest.mark.parametrize("warp", curved_warps())
def test_motion_is_the_same_at_any_resolution(warp):
    enlarged = avg_pool2d(warp.flow((6 * SIZE[0], 6 * SIZE[1])), 6) / 6
    assert (enlarged - warp.flow()).abs().max() < 0.02


def test_homography_flow_follows_its_matrix():
    warp = curved_warps()[0]
    x, y, z = warp.matrix[0] @ torch.tensor([25.0, 7, 1])
    assert_close(warp.flow()[0, :, 7, 25], torch.stack([x / z - 25, y / z - 7]))


def test_spline_passes_through_its_points():
    warp = curved_warps()[1]
    x, y = POINTS.long().T
    assert_close(warp.flow()[0, :, y, x].T, warp.view_points[0] - POINTS, atol=1e-4, rtol=0)


def test_smoothing_tames_a_bad_match():
    points = torch.cat([POINTS, POINTS[-1:] + 0.1])[None]
    moved = points.clone()
    moved[0, -1] += 3
    assert SplineWarp(points, moved, SIZE).flow().abs().max() > 10
    assert SplineWarp(points, moved, SIZE, smoothing=0.01).flow().abs().max() < 3


@pytest.mark.parametrize("direction", ["to_layer", "to_views"])
@pytest.mark.parametrize(
    ("make", "shapes"),
    [
        (lambda a: HomographyWarp(torch.eye(3) + 0.05 * a, (4, 5)), [(2, 3, 3)]),
        (lambda a, b: SplineWarp(4 * a, 4 * a + 0.3 * b.cos(), (4, 5), 0.01), [(2, 5, 2)] * 2),
        (lambda a: FlowWarp(0.2 + 0.3 * a), [(2, 2, 3, 3)]),
    ],
    ids=["homography", "spline", "flow"],
)
def test_derivatives_in_image_and_parameters(make, shapes, direction):
    inputs = [uniform(*shape, dtype=torch.float64) for shape in [(2, 1, 4, 5), *shapes]]
    assert gradcheck(
        lambda image, *parameters: getattr(make(*parameters), direction)(image),
        [tensor.requires_grad_() for tensor in inputs],
    )


def test_the_identity_still_has_a_derivative():
    shifts = torch.zeros(1, 2, requires_grad=True)
    ramp = pixel_grid(SIZE, POINTS)[None, :1]
    HomographyWarp.translation(shifts, SIZE).to_layer(ramp)[..., 5, 5].sum().backward()
    assert_close(shifts.grad, torch.tensor([[1.0, 0.0]]))


def test_stack_joins_different_kinds():
    shift = torch.tensor([1.0, 2.0])
    stacked = FlowWarp.stack([translation(kind, shift) for kind in KINDS])
    assert_close(stacked.inverse().flow()[:, :, 9, 9], -shift.expand(4, 2))


@pytest.mark.parametrize(
    "make",
    [
        FlowWarp,
        lambda: FlowWarp(torch.zeros(5, 8, 8, 2)),
        lambda: HomographyWarp(torch.zeros(5, 2, 3), SIZE),
        lambda: SplineWarp(POINTS[None, :2], POINTS[None, :2], SIZE),
    ],
)
def test_wrong_shapes_are_refused(make):
    with pytest.raises(ValueError, match=r"flow|homographies|spline"):
        make()
