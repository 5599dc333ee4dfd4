import pytest
import torch

from torchlr.data import CHALLENGES, CDnetDataset, synthetic_clip
from torchlr.io import write_image

SMALL = {"length": 8, "size": (30, 40)}


@pytest.mark.parametrize("challenge", CHALLENGES)
def test_each_challenge_changes_the_clip_and_repeats(challenge):
    before = torch.get_rng_state()
    clip = synthetic_clip(challenge, **SMALL)
    assert torch.equal(clip.frames, synthetic_clip(challenge, **SMALL).frames)
    assert not torch.equal(clip.frames, synthetic_clip(**SMALL).frames)
    assert 0 <= clip.frames.min() <= clip.frames.max() <= 1
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize("seed", range(3))
def test_frames_leave_the_background_only_at_the_mask(seed):
    frames, mask, background = synthetic_clip(["gain", "pan"], length=8, seed=seed)
    changed = (frames - background).abs().amax(1) > 0.04
    near = torch.nn.functional.max_pool2d(mask.float(), 5, 1, 2).bool()
    assert changed[~near].float().mean() < 1e-3
    assert changed[mask].float().mean() > 0.7


def test_unknown_challenge_is_named():
    with pytest.raises(ValueError, match="fog"):
        synthetic_clip(["fog"])


@pytest.fixture
def root(tmp_path):
    clip = tmp_path / "baseline" / "road"
    for folder in ("input", "groundtruth"):
        (clip / folder).mkdir(parents=True)
    for number in range(5, 11):
        write_image(clip / f"input/in{number:06}.png", torch.full((3, 8, 12), number).byte())
        if number != 9:
            write_image(clip / f"groundtruth/gt{number:06}.png", torch.ones(8, 12).bool())
    write_image(clip / "ROI.bmp", (torch.arange(12) < 6).expand(8, 12))
    (clip / "temporalROI.txt").write_text("8 2000\r\n")
    return tmp_path


def test_dataset_applies_both_regions_of_interest(root):
    ((frames, labels, name),) = CDnetDataset(root)
    assert name == "baseline/road"
    assert (frames[:, 0, 0, 0] * 255).round().tolist() == [5, 6, 7, 8, 9, 10]
    assert labels[:, 0, 0].tolist() == [85, 85, 85, 255, 85, 255]
    assert (labels[..., 6:] == 85).all()


def test_dataset_cuts_and_reduces_clips(root):
    pieces = CDnetDataset(root / "baseline/road", length=2, max_side=6)
    assert len(pieces) == 2
    assert pieces[0].frames.shape == (2, 3, 4, 6)
    assert pieces[1].labels.unique().tolist() == [85, 255]


def test_region_of_another_size_is_ignored(root):
    write_image(root / "baseline/road/ROI.bmp", torch.zeros(8, 16).bool())
    assert (CDnetDataset(root)[0].labels[3] == 255).all()


def test_folder_without_clips_is_refused(tmp_path):
    with pytest.raises(ValueError, match="no clip"):
        CDnetDataset(tmp_path)
