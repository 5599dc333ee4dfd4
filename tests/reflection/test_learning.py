import pytest
import torch

import torchlr
from torchlr.data import reflection_scene
from torchlr.losses import separation_loss
from torchlr.ops import HomographyWarp
from torchlr.reflection import ConvEdgeWeights, ConvPrior, ShadingCorrection


@pytest.fixture(scope="module")
def scene():
    return reflection_scene(0, (40, 48), motion=5)


@pytest.fixture(scope="module")
def warps(scene):
    return scene.background_warp.dense(), scene.reflection_warp.dense()


def with_learned_parts():
    shading = ShadingCorrection(width=4)
    return torchlr.CLORD(edge_weights=ConvEdgeWeights(), prior=ConvPrior(), shading=shading)


def test_untrained_layers_equal_the_solver(scene, warps):
    solver = torchlr.CLORD(max_iterations=6, tolerance=0)
    for net in (solver.unroll(6), solver.unroll(6, tied=True), with_learned_parts().unroll(6)):
        out = net(scene.views, warps=warps, keep_iterates=True)
        torch.testing.assert_close(out.reflection, solver(scene.views, warps=warps).reflection)
        assert len(out.iterates) == 6
        assert torch.equal(out.iterates[-1].background, out.background)


def test_gradients_match_finite_differences():
    generator = torch.Generator().manual_seed(0)
    views = 0.2 + 0.6 * torch.rand(3, 1, 10, 12, generator=generator, dtype=torch.float64)
    shifts = 3 * torch.rand(2, 3, 2, generator=generator, dtype=torch.float64) - 1.5
    net = torchlr.CLORD().unroll(2).double()

    def separate(views, shifts, gains):
        warps = tuple(HomographyWarp.translation(x, (10, 12)) for x in shifts)
        call = {"log_gains.outlier": gains}, (views,), {"warps": warps}
        out = torch.func.functional_call(net, *call)
        return out.background, out.reflection

    inputs = [x.requires_grad_() for x in (views, shifts, torch.zeros(10, dtype=torch.float64))]
    assert torch.autograd.gradcheck(separate, inputs, eps=1e-7, atol=1e-4, fast_mode=True)


def test_checkpointing_gives_the_same_gradient(scene, warps):
    def gradient(backward):
        views = scene.views.clone().requires_grad_()
        out = torchlr.CLORD().unroll(8, backward=backward)(views, warps=warps)
        return torch.autograd.grad(out.reflection.square().sum(), views)

    torch.testing.assert_close(gradient("checkpoint"), gradient("unrolled"))
    assert torch.cosine_similarity(*gradient("truncated"), *gradient("unrolled")).mean() > 0


def test_training_lowers_the_loss_and_survives_saving(scene, warps, tmp_path):
    torch.manual_seed(0)
    net = with_learned_parts().unroll(5)
    optimizer, losses = torch.optim.Adam(net.parameters(), 0.02), []
    for _ in range(8):
        optimizer.zero_grad()
        loss = separation_loss(net(scene.views, warps=warps), scene.background, scene.reflection)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < 0.95 * losses[0]
    assert all(parameter.grad.any() for parameter in net.parameters())
    torchlr.save(net, tmp_path / "net.safetensors")
    outs = [x(scene.views, warps=warps) for x in (net, torchlr.load(tmp_path / "net.safetensors"))]
    assert torch.equal(outs[0].background, outs[1].background)


def test_autocast_changes_nothing(scene):
    net = with_learned_parts().unroll(2)
    with torch.autocast("cpu", torch.bfloat16):
        mixed = net(scene.views)
    assert torch.equal(mixed.background, net(scene.views).background)


@pytest.mark.parametrize("trace", ["compile", "export"])
def test_fixed_depth_with_given_warps_traces_as_one_graph(scene, warps, trace):
    class Pipeline(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.net = with_learned_parts().unroll(1)

        def forward(self, views):
            return self.net(views, warps=tuple(warp[1:3] for warp in warps)).background

    if trace == "compile" and torch.__version__ < "2.14":
        pytest.skip("older compilers cannot trace the checks on the views")
    pipeline, views = Pipeline(), scene.views[1:3]
    if trace == "compile":
        traced = torch.compile(pipeline, fullgraph=True, backend="eager")
    else:
        traced = torch.export.export(pipeline, (views,)).module()
    torch.testing.assert_close(traced(views), pipeline(views))


def test_the_shipped_model_beats_its_untrained_self():
    scene = reflection_scene(3, (64, 96), motion=5)
    trained = torchlr.load_pretrained("clord")
    untrained = torchlr.CLORD(passes=trained.passes).unroll(trained.layers)
    with torch.no_grad():
        outs = [net(scene.views, warps=scene[3:5]) for net in (trained, untrained)]
    after, before = (separation_loss(out, scene.background, scene.reflection) for out in outs)
    assert after < before
