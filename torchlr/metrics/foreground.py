"""Scores of foreground masks: equations 173 to 179 of the survey by Bouwmans et al."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

FOREGROUND_LABEL = 255
SHADOW_LABEL = 50
OUTSIDE_LABEL = 85


@dataclass(frozen=True)
class Confusion:
    """Pixel counts of a mask against the truth. Add two to pool them.

    A score whose denominator is empty is 0.
    """

    true_positives: int = 0
    false_positives: int = 0
    false_negatives: int = 0
    true_negatives: int = 0

    def __add__(self, other: Confusion) -> Confusion:
        return Confusion(
            self.true_positives + other.true_positives,
            self.false_positives + other.false_positives,
            self.false_negatives + other.false_negatives,
            self.true_negatives + other.true_negatives,
        )

    @property
    def recall(self) -> float:
        """The detection rate, equation 173."""
        return _share(self.true_positives, self.false_negatives)

    @property
    def specificity(self) -> float:
        """Equation 174."""
        return _share(self.true_negatives, self.false_positives)

    @property
    def false_positive_rate(self) -> float:
        """Equation 175."""
        return _share(self.false_positives, self.true_negatives)

    @property
    def false_negative_rate(self) -> float:
        """Equation 176."""
        return _share(self.false_negatives, self.true_positives)

    @property
    def percent_wrong(self) -> float:
        """The percentage of wrong classifications, equation 177."""
        wrong = self.false_positives + self.false_negatives
        return 100 * _share(wrong, self.true_positives + self.true_negatives)

    @property
    def precision(self) -> float:
        """Equation 178."""
        return _share(self.true_positives, self.false_positives)

    @property
    def f_measure(self) -> float:
        """The harmonic mean of recall and precision, equation 179."""
        return _share(2 * self.true_positives, self.false_positives + self.false_negatives)

    @property
    def two_class_f_measure(self) -> float:
        """The F-measure of recall and precision, each averaged over both classes.

        It is far higher than `f_measure`, since the background is the easy class.
        """
        recall = (self.recall + self.specificity) / 2
        precision = (self.precision + _share(self.true_negatives, self.false_negatives)) / 2
        return 2 * recall * precision / (recall + precision) if recall else 0.0


def _share(part: int, rest: int) -> float:
    return part / max(part + rest, 1)


def split_labels(labels: Tensor) -> tuple[Tensor, Tensor]:
    """Which pixels are foreground, and which are scored, as two bool tensors.

    `labels` is a bool mask, or holds CDnet's integer labels: 255 is foreground, 0 and 50 (shadow)
    are background, and the rest (85 outside the region of interest, 170 unknown) is not scored.
    """
    if labels.dtype == torch.bool:
        return labels, torch.ones_like(labels)
    if labels.is_floating_point() or (labels.numel() and labels.max() == 1):
        raise ValueError(
            "labels must be bool, or CDnet's integers with 255 for foreground; "
            "pass a mask of zeros and ones as labels.bool()"
        )
    foreground = labels == FOREGROUND_LABEL
    return foreground, foreground | (labels <= SHADOW_LABEL)


def confusion(mask: Tensor, labels: Tensor) -> Confusion:
    """Count a bool `mask` against `labels` of the same shape (see `split_labels`).

    >>> mask = torch.tensor([True, True, False, True])
    >>> counts = confusion(mask, torch.tensor([255, 50, 0, 170]))
    >>> counts.recall, counts.precision
    (1.0, 0.5)
    """
    mask, labels = torch.as_tensor(mask), torch.as_tensor(labels)
    if mask.dtype != torch.bool:
        raise ValueError(f"mask must be bool, not {mask.dtype}; threshold a probability first")
    if mask.shape != labels.shape:
        raise ValueError(f"mask is {tuple(mask.shape)} but labels are {tuple(labels.shape)}")
    foreground, scored = split_labels(labels)
    hits, found, present, total = (
        int(pixels.count_nonzero())
        for pixels in (mask & foreground, mask & scored, foreground, scored)
    )
    return Confusion(hits, found - hits, present - hits, total - found - present + hits)


def f_measure(mask: Tensor, labels: Tensor) -> float:
    """Equation 179, pooled over all scored pixels of a bool `mask`.

    >>> f_measure(torch.tensor([True, True, False]), torch.tensor([True, False, True]))
    0.5
    """
    return confusion(mask, labels).f_measure
