from random import Random

import pytest
import torch
from torch.nn.functional import avg_pool2d

from torchlr.data.pictures import street
from torchlr.reflection.selection import select_views

WORLD = street((100, 400), Random(0))


def film(places, sharp=lambda index: True):
    for index, x in enumerate(places):
        frame = WORLD[:, :, x : x + 160]
        yield frame if sharp(index) else avg_pool2d(frame, 3, 1, 1, count_include_pad=False)


def test_blurred_frames_are_passed_over():
    picked, reference = select_views(film(range(30), sharp=lambda index: index % 4 == 1))
    assert reference in (13, 17)
    assert [index % 4 for index in picked] == [1] * 5
    assert picked[-1] - picked[0] >= 24


def test_views_are_spread_in_place_when_the_camera_rests():
    places = [0] * 30 + list(range(0, 18, 2))
    picked, _ = select_views(film(places))
    assert len({places[index] for index in picked}) >= 4


def test_a_long_pan_gives_views_that_overlap_the_reference():
    picked, reference = select_views(film(range(0, 240, 3)), reference=20)
    assert reference == 20
    assert 20 in picked
    assert 4 <= max(abs(index - 20) for index in picked) <= 7


def test_a_fast_pan_or_a_short_clip_still_gives_views():
    assert len(set(select_views(film(range(0, 240, 25)))[0])) == 5
    assert select_views(film([0, 1]))[0] == [0, 1]
    assert len(set(select_views(torch.zeros(9, 3, 16, 16))[0])) == 5


def test_a_reference_beyond_the_end_is_refused():
    with pytest.raises(ValueError, match="from 0 to 2"):
        select_views(film(range(3)), reference=3)
