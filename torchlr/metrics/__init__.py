"""Measures of how close a result is to the truth."""

from torchlr.metrics.image import ncc, psnr, ssim

__all__ = ["ncc", "psnr", "ssim"]
