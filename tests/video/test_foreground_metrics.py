import pytest
import torch

from torchlr.metrics import Confusion, confusion, f_measure


def test_scores_match_a_worked_example():
    labels = torch.tensor([255] * 8 + [0] * 10 + [50] * 2 + [85, 170], dtype=torch.uint8)
    mask = torch.tensor([1] * 6 + [0] * 2 + [1] * 3 + [0] * 7 + [1, 0] + [1, 1]).bool()
    counts = confusion(mask, labels)
    assert counts == Confusion(6, 4, 2, 8)
    assert (counts.recall, counts.false_negative_rate) == (6 / 8, 2 / 8)
    assert (counts.specificity, counts.false_positive_rate) == (8 / 12, 4 / 12)
    assert (counts.precision, counts.percent_wrong) == (0.6, 30)
    assert counts.f_measure == pytest.approx(2 * 0.75 * 0.6 / 1.35)
    recall, precision = (6 / 8 + 8 / 12) / 2, (6 / 10 + 8 / 10) / 2
    assert counts.two_class_f_measure == pytest.approx(2 / (1 / recall + 1 / precision))


def test_counts_pool_over_frames():
    mask, truth = torch.rand(2, 5, 9, generator=torch.Generator().manual_seed(0)) > 0.5
    assert sum(map(confusion, mask, truth), Confusion()) == confusion(mask, truth)


def test_empty_masks_score_zero():
    nothing = torch.zeros(4, dtype=torch.bool)
    assert f_measure(nothing, nothing) == 0


@pytest.mark.parametrize(
    ("mask", "labels", "cause"),
    [
        (torch.ones(3), torch.ones(3).bool(), "threshold"),
        (torch.ones(3).bool(), torch.ones(1).bool(), "labels are"),
        (torch.ones(3).bool(), torch.tensor([0, 1, 1]), "zeros and ones"),
        (torch.ones(3).bool(), torch.ones(3), "zeros and ones"),
    ],
)
def test_ambiguous_input_is_refused(mask, labels, cause):
    with pytest.raises(ValueError, match=cause):
        confusion(mask, labels)
