from functools import cache
from itertools import count, islice
from random import Random

import pytest
import torch

import torchlr
from torchlr import ForegroundDetector
from torchlr.data import pictures, synthetic_clip
from torchlr.metrics import f_measure
from torchlr.video import MaskRefiner
from torchlr.video.memory import CAPACITY
from torchlr.video.watch import LIVE, Watch

SIZE = (60, 80)
FIELDS = "background", "foreground", "probability", "mask"


@cache
def street(seed=0, size=SIZE):
    """A textured scene with blue below one half, so that a blue object always shows."""
    scene = pictures.street(size, Random(seed))
    return 0.1 + scene * torch.tensor([0.6, 0.6, 0.3]).view(3, 1, 1)


def film(backgrounds, columns, side=12):
    """A blue square at each frame's column, or nowhere for None, with a little noise."""
    frames = backgrounds.expand(len(columns), -1, -1, -1).clone()
    mask = torch.zeros_like(frames[:, 0], dtype=torch.bool)
    for frame, inside, left in zip(frames, mask, columns, strict=True):
        if left is not None:
            inside[24 : 24 + side, left : left + side] = True
            frame[:, inside] = torch.tensor([[0.1], [0.1], [0.9]])
    noise = torch.randn(frames.shape, generator=torch.Generator().manual_seed(0))
    return frames + 0.005 * noise, mask


def crossing(length):
    return [2 * t % 66 for t in range(length)]


def as_opencv(frames):
    return (frames.clamp(0, 1) * 255).round().byte().movedim(1, -1).contiguous().numpy()


def masks(results):
    return torch.stack([result.mask for result in results])


@pytest.fixture(params=["offline", "stream"])
def find(request):
    detector = ForegroundDetector()
    if request.param == "offline":
        return lambda frames: detector(frames).mask
    return lambda frames: masks(detector.stream(iter(frames)))


@pytest.mark.parametrize("reduction", [1, 2, 3])
def test_background_is_recovered_at_full_detail_without_a_clean_frame(reduction):
    frames, truth = film(street(size=(61, 83)), crossing(40))
    out = ForegroundDetector(reduction=reduction)(frames)
    assert f_measure(out.mask, truth) > (0.95 if reduction == 1 else 0.8)
    assert (out.background - street(size=(61, 83))).abs().mean() < 0.004
    assert torch.allclose(out.background + out.foreground, frames, atol=1e-6)
    assert torch.equal(out.mask, out.probability > 0.5)


def test_changing_light_is_not_foreground(find):
    time = torch.linspace(0, 1, 64).view(-1, 1, 1, 1)
    light = (1 - 0.35 * (time > 0.6)) * (1 + 0.4 * time * torch.linspace(-1, 1, SIZE[1]))
    frames, truth = film(street() * light, crossing(64))
    assert f_measure(find(frames), truth) > 0.9


def test_ripples_and_a_soft_shadow_are_not_foreground(find):
    scenes = street().repeat(48, 1, 1, 1)
    scenes[:, :, 42:] += 0.07 * torch.randn(48, 1, 18, 80, generator=torch.Generator())
    for scene, left in zip(scenes, crossing(48), strict=True):
        scene[:, 8:22, left : left + 12] *= 0.75
    frames, truth = film(scenes, crossing(48))
    assert f_measure(find(frames), truth) > 0.9


@pytest.mark.parametrize("fidget", [0, 1])
def test_object_that_stops_for_most_of_the_clip_stays_foreground(find, fidget):
    columns = [None] * 20 + [30 + fidget * (t // 5 % 2) for t in range(70)]
    frames, truth = film(street(), columns)
    assert f_measure(find(frames), truth) > 0.9


def test_object_that_leaves_late_has_no_ghost():
    frames, truth = film(street(), [30] * 50 + [None] * 20)
    assert f_measure(ForegroundDetector()(frames).mask, truth) > 0.9


def test_parked_object_joins_the_background_after_memory():
    frames, _ = film(street(), [None] * 32 + [30] * 200)
    found = masks(ForegroundDetector(memory=64).stream(frames))
    assert found[40].sum() > 120
    assert not found[-1].any()


@pytest.mark.parametrize("motion", ["jitter", "pan"])
def test_moving_camera_is_followed(find, motion):
    world = street(size=(70, 160))
    shake = torch.randint(5, (64, 2), generator=torch.Generator().manual_seed(0)).tolist()
    corners = shake if motion == "jitter" else [(4, t) for t in range(64)]
    views = torch.stack([world[:, y : y + 60, x : x + 80] for y, x in corners])
    frames, truth = film(views, [10 + 3 * t % 48 for t in range(64)])
    assert f_measure(find(frames), truth) > 0.85


def test_cut_to_another_scene_starts_afresh(find):
    scenes = torch.stack([street()] * 40 + [0.8 - street(1)] * 40)
    frames, truth = film(scenes, crossing(80))
    assert f_measure(find(frames), truth) > 0.85


def test_scan_equals_a_call_across_blocks():
    frames, _ = film(street(), crossing(70))
    detector = ForegroundDetector(memory=32)
    whole, results = detector(frames), list(detector.scan(frames))
    for name, part in zip(FIELDS, whole, strict=True):
        assert torch.allclose(torch.stack([getattr(r, name) for r in results]), part, atol=1e-6)


@pytest.mark.parametrize("call", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("read", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_fields_are_as_at_the_call_wherever_they_are_read(call, read):
    frames = film(street(), crossing(18))[0].requires_grad_()
    with call():
        early, late = ForegroundDetector()(frames), ForegroundDetector()(frames)
        expected = tuple(early)
    with read(), torch.autocast("cpu", torch.bfloat16):
        found = tuple(late)
    assert all(map(torch.equal, found, expected))
    assert [x.requires_grad for x in found[:3]] == [call is torch.enable_grad] * 3


@pytest.mark.parametrize("form", [torch.Tensor.clone, torch.Tensor.half, as_opencv])
def test_change_of_one_pixel_after_the_call_cannot_spoil_a_result(form):
    buffer = form(film(street(), crossing(18))[0])
    expected, out = ForegroundDetector()(buffer).background, ForegroundDetector()(buffer)
    buffer[17, 1, 1, 1] = 0
    assert torch.equal(out.background, expected)
    with pytest.raises(RuntimeError, match="changed"):
        out.foreground  # noqa: B018


def test_fields_depend_on_neither_each_other_nor_later_training():
    frames, _ = film(street(), crossing(8))
    net = torchlr.load_pretrained("foreground")
    with torch.no_grad():
        pairs = [(net(frames), net(frames)), (next(net.stream(frames)), next(net.stream(frames)))]
        expected = [[getattr(early, name) for name in FIELDS] for early, _ in pairs]
        for parameter in net.parameters():
            parameter.zero_()
        pairs[1][1].frame.zero_()
        for (_, late), fields in zip(pairs, expected, strict=True):
            for name, field in zip(FIELDS, fields, strict=True):
                assert torch.equal(getattr(late, name), field)
                getattr(late, name).zero_()


def test_distributed_wrapper_finds_the_parameters_behind_lazy_fields():
    frames, _ = film(street(), crossing(8))
    net = ForegroundDetector(refiner=MaskRefiner(widths=(4, 8))).unroll(2)
    (expected,) = torch.autograd.grad(net(frames).probability.mean(), net.refiner.head.bias)
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        wrapped = torch.nn.parallel.DistributedDataParallel(net, find_unused_parameters=True)
        wrapped(frames).probability.mean().backward()
    finally:
        torch.distributed.destroy_process_group()
    assert torch.allclose(net.refiner.head.bias.grad, expected)


@pytest.mark.parametrize("latency", [1, 32])
def test_stream_keeps_its_latency_on_an_endless_source_that_reuses_its_buffer(latency):
    frames, truth = film(street(), crossing(66))
    buffer, read = torch.empty_like(frames[0]), []

    def camera():
        for number in count():
            read.append(number)
            yield buffer.copy_(frames[number % 66])

    results = []
    for result in islice(ForegroundDetector().stream(camera(), latency), 66):
        assert len(read) - len(results) <= latency
        results.append(result)
    assert torch.equal(torch.stack([result.frame for result in results]), frames)
    assert f_measure(masks(results)[33:], truth[33:]) > 0.85


def test_memory_holds_a_bounded_even_sample_of_recent_frames():
    frames = [torch.rand(1, 8, 8)] * 32
    watch = Watch(ForegroundDetector(), LIVE, frames[0])
    for _ in range(100):
        watch.observe(frames, watch.reduce(frames))
    numbers = torch.tensor([key.number for key in watch.keys])
    assert len(numbers) == CAPACITY
    assert 3200 - 1024 <= numbers[0] < 3200 - 900
    assert numbers.diff().max() <= 48


def test_input_forms_agree(find):
    levels = (film(street(), crossing(20))[0].clamp(0, 1) * 255).round().byte()
    expected = find(levels / 255)
    assert torch.equal(find(levels), expected)
    assert torch.equal(find(levels.permute(0, 2, 3, 1).numpy()), expected)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(find(levels / 255), expected)
    assert f_measure(find(levels.double() / 255), expected) > 0.99
    assert f_measure(find(levels.half() / 255), expected) > 0.99
    assert torch.equal(find(levels[:, 2:]), find(levels[:, 2:].expand(-1, 3, -1, -1)))


@pytest.mark.parametrize("reduction", [2, 3, 12])
def test_eight_bit_frames_are_reduced_like_floats(reduction):
    images = as_opencv(film(street(size=(61, 83)) + 0.3, crossing(8))[0])
    detector = ForegroundDetector(reduction=reduction)
    found, expected = detector(images), detector(torch.from_numpy(images) / 255)
    for ours, theirs in islice(zip(found, expected, strict=True), 3):
        assert (ours - theirs).abs().mean() < 1e-4


@pytest.mark.parametrize("shape", [(1, 3, 20, 30), (2, 1, 1, 1), (9, 3, 5, 200), (20, 1, 30, 13)])
@pytest.mark.parametrize("fill", [torch.zeros, torch.ones, torch.rand])
def test_degenerate_clips_give_finite_results_and_gradients(shape, fill):
    frames = fill(shape).requires_grad_()
    out = ForegroundDetector().unroll(2)(frames)
    (out.probability.sum() + out.background.sum()).backward()
    assert out.background.shape == shape
    assert all(x.isfinite().all() for x in (*out, frames.grad))
    assert fill is torch.rand or not out.mask.any()


def test_bad_input_names_its_cause(find):
    frames = torch.rand(6, 3, 16, 16)
    spoiled = frames.clone()
    spoiled[4, 0, 3, 3] = torch.nan
    for bad, cause in [(spoiled, "NaN"), (255 * frames, "255"), (frames[:, :2], "grey or RGB")]:
        with pytest.raises(ValueError, match=cause):
            find(bad)
    with pytest.raises(ValueError, match="16, 15"):
        find([*frames, frames[0, ..., 1:]])


def test_scan_refuses_an_iterator_and_a_call_refuses_too_much():
    with pytest.raises(TypeError, match="stream"):
        next(ForegroundDetector().scan(iter(torch.rand(4, 1, 8, 8))))
    with pytest.raises(MemoryError, match="scan"):
        ForegroundDetector()(torch.zeros(1, 3, 480, 640).expand(10**6, -1, -1, -1))


@pytest.mark.parametrize("solver", ["median", "ialm", "decolor", "grasta", "mahnmf"])
def test_other_solvers_plug_in(solver):
    frames, truth = film(street(), crossing(33))
    assert f_measure(ForegroundDetector(solver=solver)(frames).mask, truth) > 0.9


def test_gradients_reach_the_frames_the_solver_and_the_refiner():
    clip = synthetic_clip(["illumination", "jitter"], length=16, size=(40, 48))
    net = ForegroundDetector(refiner=MaskRefiner(widths=(4, 8))).unroll(3)
    frames = clip.frames.requires_grad_()
    torchlr.losses.mask_loss(net(frames).probability, clip.mask).backward()
    for gradient in (frames.grad, net.solver.log_gains["penalty"].grad, net.refiner.head.bias.grad):
        assert gradient.isfinite().all()
        assert gradient.any()


def test_saved_detector_gives_the_same_result(tmp_path):
    frames, _ = film(street(), crossing(12))
    net = ForegroundDetector(refiner=MaskRefiner(widths=(4, 8)), bias=2.0).unroll(2).eval()
    torch.nn.init.normal_(net.refiner.head.weight)
    torchlr.save(net, tmp_path / "net.safetensors")
    again = torchlr.load(tmp_path / "net.safetensors")
    assert torch.equal(again(frames).probability, net(frames).probability)


def test_pretrained_model_beats_the_fixed_rule_under_hard_shadows():
    clips = [synthetic_clip(["shadows", "crowd"], length=24, seed=seed) for seed in range(3)]
    with torch.no_grad():
        fixed, trained = (
            sum(f_measure(detector(clip.frames).mask, clip.mask) for clip in clips) / 3
            for detector in (ForegroundDetector(), torchlr.load_pretrained("foreground"))
        )
    assert trained > fixed + 0.03
