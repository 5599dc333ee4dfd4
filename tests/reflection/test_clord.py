import pytest
import torch

import torchlr
from torchlr.data import reflection_scene
from torchlr.metrics import ncc
from torchlr.reflection import Motion, pyramid

SIZE = (96, 128)
quick = torchlr.CLORD(max_iterations=40)


@pytest.fixture(scope="module")
def scene():
    return reflection_scene(0, SIZE, motion=8)


def true_warps(scene):
    return scene.background_warp, scene.reflection_warp


def remaining(out, scene):
    """The background's error, as a share of the untouched view's."""
    untouched = ncc(scene.views[len(scene.views) // 2], scene.background)
    return (1 - ncc(out.background, scene.background)) / (1 - untouched)


def test_recovers_planted_layers(scene):
    views = scene.views.clone()
    out = torchlr.CLORD()(views)
    assert out.separated
    assert out.aligned.all()
    assert torch.equal(views, scene.views)
    assert remaining(out, scene) < 0.25
    assert ncc(out.reflection, scene.reflection) > 0.9
    assert (out.background + out.reflection - views[2]).abs().mean() < 0.01
    assert (out.render() - views).abs().median() < 0.02


def test_any_order_and_reference(scene):
    out = quick(scene.views[[2, 4, 0, 3, 1]], reference=0)
    assert remaining(out, scene) < 0.4
    assert out.background_warp.flow()[0].abs().max() < 0.01


def test_given_warps_follow_the_reference(scene):
    out = quick(scene.views, reference=1, warps=true_warps(scene))
    truth = scene.background_warp.to_views(scene.background)[1]
    assert 1 - ncc(out.background, truth) < 0.5 * (1 - ncc(scene.views[1], truth))


@pytest.mark.parametrize(("count", "size", "channels"), [(2, (96, 128), 3), (3, (127, 97), 1)])
def test_few_views_grey_odd_and_portrait(count, size, channels):
    scene = reflection_scene(1, size, count, motion=8)
    layers = {k: getattr(scene, k)[..., :channels, :, :] for k in ("views", "background")}
    scene = scene._replace(**layers)
    out = quick(scene.views)
    assert out.background.shape == out.reflection.shape == (channels, *size)
    assert remaining(out, scene) < 0.9


@pytest.mark.parametrize("size", [(8, 8), (9, 300)])
def test_tiny_views_give_finite_layers(size):
    out = quick(reflection_scene(0, size, 3).views)
    assert out.background.isfinite().all()
    assert out.reflection.isfinite().all()


def test_large_views_get_their_detail_back(scene, monkeypatch):
    monkeypatch.setattr(pyramid, "WHOLE_PIXELS", 5000)
    out = quick(scene.views, warps=true_warps(scene))
    for found, true in ((out.background, scene.background), (out.reflection, scene.reflection)):
        assert ncc(found.diff(), true.diff()) > 0.8


def test_a_tone_curve_and_exposure_changes_are_undone():
    scene = reflection_scene(2, SIZE, motion=8, exposure=0.08, noise=0)
    views, background = scene.views.sqrt(), scene.background.sqrt()
    out = torchlr.CLORD()(views, warps=true_warps(scene))
    assert remaining(out, scene._replace(views=views, background=background)) < 0.4


def test_a_glint_in_the_reference_alone_is_removed(scene):
    views = scene.views.clone()
    views[2, :, 40:46, 60:66] = 1
    clean, spoiled = (quick(x, warps=true_warps(scene)).background for x in (scene.views, views))
    patch = ..., slice(40, 46), slice(60, 66)
    assert (spoiled - clean)[patch].abs().mean() < 0.25 * (1 - scene.views[2][patch]).mean()


@pytest.mark.parametrize("kind", ["repeated", "black"])
def test_without_parallax_the_reference_comes_back(scene, kind):
    views = scene.views[[2, 2, 2]] * (kind == "repeated")
    out = quick(views)
    assert not out.separated
    assert torch.equal(out.background, views[1])
    assert not out.reflection.any()


def test_an_unrelated_view_is_flagged_and_left_out(scene):
    views = scene.views.clone()
    views[0] = reflection_scene(7, SIZE).views[0].flip(1)
    out = quick(views)
    assert out.aligned.tolist() == [False, True, True, True, True]
    assert remaining(out, scene) < 0.5


def test_a_bad_item_leaves_its_batch_unharmed(scene):
    unrelated = torch.rand(scene.views.shape, generator=torch.Generator().manual_seed(0))
    views = torch.stack([scene.views, scene.views[[2] * 5], unrelated]).requires_grad_()
    net = torchlr.CLORD().unroll(3)
    out = net(views)
    assert out.separated.tolist() == [True, False, False]
    assert out.aligned[2].tolist() == [False, False, True, False, False]
    torch.testing.assert_close(out.background[0], net(scene.views).background, atol=1e-4, rtol=0)
    (out.background.square().sum() + out.reflection.sum()).backward()
    assert all(x.grad.isfinite().all() for x in (views, *net.parameters()))
    assert views.grad[0].flatten(1).any(1).all()


def test_batch_items_stop_on_their_own(scene):
    net = torchlr.CLORD(max_iterations=30, tolerance=1e-3)
    views = torch.stack([scene.views, scene.views * 0.2])
    together = net(views, warps=true_warps(scene)).reflection
    alone = torch.stack([net(item, warps=true_warps(scene)).reflection for item in views])
    torch.testing.assert_close(together, alone, atol=1e-4, rtol=0)


def test_a_replaced_motion_estimator_is_used(scene):
    class Known(torch.nn.Module):
        def forward(self, views, reference):
            yes = torch.ones(views.shape[:2], dtype=torch.bool)
            return Motion(scene.reflection_warp[None], scene.background_warp[None], yes[:, 0], yes)

    out = torchlr.CLORD(motion=Known(), max_iterations=60)(scene.views)
    assert ncc(out.reflection, scene.background) > 0.8


@pytest.mark.parametrize("options", [{"outlier": 0}, {"passes": (1, 2)}, {"stride": -1}])
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        torchlr.CLORD(**options)
