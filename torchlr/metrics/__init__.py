"""Measures of how close a result is to the truth."""

from torchlr.metrics.foreground import Confusion, confusion, f_measure, split_labels
from torchlr.metrics.image import ncc, psnr, ssim

__all__ = ["Confusion", "confusion", "f_measure", "ncc", "psnr", "split_labels", "ssim"]
