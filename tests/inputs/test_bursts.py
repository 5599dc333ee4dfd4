"""Bursts that were shot badly, or with more views than usual."""

import pytest
import torch
from PIL import Image

import torchlr
from torchlr.cli import main
from torchlr.data import reflection_scene
from torchlr.io import write_image
from torchlr.io.pictures import to_bytes
from torchlr.metrics import ncc

SIZE = (96, 128)


@pytest.fixture(scope="module")
def photo():
    """Through glass, and wider than a view."""
    return Image.fromarray(to_bytes(reflection_scene(0, (144, 352), 2).views[0]))


def views_of(photo, turns, lefts):
    crops = [
        photo.rotate(turn, Image.Resampling.BICUBIC).crop((left, 24, left + SIZE[1], 24 + SIZE[0]))
        for turn, left in zip(turns, lefts, strict=True)
    ]
    return torchlr.core.images.as_images(crops)


@pytest.mark.parametrize("name", ["default", "clord"])
def test_a_camera_that_only_turned_gives_the_reference_back(photo, name):
    views = views_of(photo, (-2, 0, 3), (106, 112, 117))
    model = torchlr.CLORD() if name == "default" else torchlr.load_pretrained(name)
    with torch.no_grad():
        out = model(views)
    assert out.aligned.all()
    assert not out.separated
    assert torch.equal(out.background, views[1])
    assert not out.reflection.any()


def test_the_command_names_views_that_moved_too_far(photo, tmp_path, capsys):
    for index, view in enumerate(views_of(photo, (0, 0, 0), (0, 112, 224))):
        write_image(tmp_path / f"{index}.png", view)
    assert main(["reflect", str(tmp_path), "-o", str(tmp_path / "out")]) == 1
    assert f"align {tmp_path / '0.png'}, {tmp_path / '2.png'};" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_twelve_views_are_all_used():
    scene = reflection_scene(0, SIZE, 12, motion=6)
    with torch.no_grad():
        out = torchlr.CLORD().unroll(3)(scene.views)
    assert out.aligned.tolist() == [True] * 12
    untouched = ncc(scene.views[6], scene.background)
    assert 1 - ncc(out.background, scene.background) < 0.5 * (1 - untouched)
