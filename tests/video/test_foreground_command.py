import json
import shutil

import pytest
import torch

from torchlr import ForegroundDetector, io
from torchlr.cli import main
from torchlr.data import synthetic_clip
from torchlr.metrics import f_measure
from train import evaluate_foreground

CLIP = synthetic_clip(length=20, size=(45, 61), seed=1)


@pytest.fixture
def clip(tmp_path):
    folder = tmp_path / "data" / "café road"
    for kind, prefix, images in (("input", "in", CLIP.frames), ("groundtruth", "gt", CLIP.mask)):
        (folder / kind).mkdir(parents=True)
        for number, image in enumerate(images):
            io.write_image(folder / kind / f"{prefix}{number}.png", image)
    return folder


def run(source, out, *options):
    return main(["foreground", str(source), "-o", str(out), *options])


def written(out):
    return io.read_frames(out / "masks")[:, 0].bool()


@pytest.mark.parametrize("options", [(), ("--live", "--solver", "ialm")])
def test_folder_of_frames_gives_the_modules_result(clip, tmp_path, options):
    assert run(clip / "input", tmp_path / "out", *options) == 0
    assert f_measure(written(tmp_path / "out"), ForegroundDetector()(CLIP.frames).mask) > 0.9
    assert (io.read_image(tmp_path / "out/background.png") - CLIP.background[0]).abs().mean() < 0.01


def test_video_keeps_its_rate_and_a_second_run_leaves_nothing_stale(clip, tmp_path):
    out = tmp_path / "out"
    assert run(clip / "input", out, "--background-video") == 0
    assert len(io.read_frames(out / "background.mp4")) == 20
    with io.VideoWriter(tmp_path / "short.mp4", 12) as video:
        for frame in CLIP.frames[:9]:
            video.write(frame)
    assert run(tmp_path / "short.mp4", out) == 0
    overlay = io.Frames(out / "overlay.mp4")
    assert (len(written(out)), len(list(overlay)), overlay.rate) == (9, 9, 12)
    assert not (out / "background.mp4").exists()


def test_nothing_of_the_users_is_lost(clip, tmp_path, capsys):
    out = tmp_path / "out"
    (out / "masks").mkdir(parents=True)
    io.write_image(out / "masks/000000.png", CLIP.mask[0])
    assert run(clip / "input", out) == 1
    assert "000000.png is not from an earlier run" in capsys.readouterr().err
    assert run(clip / "input", clip / "input") == 1
    shutil.rmtree(out)
    assert run(clip / "input", out) == 0
    assert run(out / "overlay.mp4", out) == 1
    (clip / "input/in7.png").write_text("not a picture")
    assert run(clip / "input", out) == 1
    assert "in7.png" in capsys.readouterr().err
    assert len(written(out)) == 20


def test_interruption_keeps_what_was_written(clip, tmp_path, monkeypatch):
    def interrupted(detector, frames):
        yield from detector.stream(list(frames)[:8])
        raise KeyboardInterrupt

    monkeypatch.setattr(ForegroundDetector, "scan", interrupted)
    assert run(clip / "input", tmp_path / "out") == 130
    assert len(written(tmp_path / "out")) == len(io.read_frames(tmp_path / "out/overlay.mp4")) == 8


def test_evaluation_scores_and_resumes(clip, tmp_path):
    def evaluate(comparison, *names):
        evaluate_foreground.main([comparison, str(clip.parent), *names, "-o", str(tmp_path)])
        return json.loads((tmp_path / f"{comparison}.json").read_text())["runs"]

    first = evaluate("solvers", "median")
    assert evaluate("solvers", "median", "pca")["median"] == first["median"]
    assert "| pca |" in (tmp_path / "solvers.md").read_text()
    assert (tmp_path / "solvers.png").exists()
    expected = f_measure(ForegroundDetector()(io.read_frames(clip / "input")).mask, CLIP.mask)
    assert evaluate("detectors", "offline")["offline"]["café road"]["f"] == [expected]
    with pytest.raises(SystemExit, match="other data or settings"):
        evaluate("solvers", "median", "--frames", "5")


def test_majority_is_a_median_filter():
    mask = torch.rand(2, 9, 9, generator=torch.Generator().manual_seed(0)) > 0.5
    windows = mask.unfold(1, 3, 1).unfold(2, 3, 1).flatten(3).byte()
    assert torch.equal(evaluate_foreground.majority(mask, 3)[:, 1:-1, 1:-1], windows.median(3)[0])
