import numpy as np
import pytest
import torch

from torchlr.metrics import ncc, psnr, ssim

FIRST, SECOND = torch.rand(2, 2, 3, 11, 11, generator=torch.Generator().manual_seed(0)).double()


def test_ncc_is_the_correlation_once_channel_means_are_gone():
    first, second = (x[0].numpy() for x in (FIRST, FIRST + SECOND))
    centred = [(x - x.mean((1, 2), keepdims=True)).ravel() for x in (first, second)]
    tinted = FIRST + torch.tensor([0.1, 0.5, 0.9]).view(3, 1, 1)
    assert ncc(tinted, FIRST + SECOND)[0].item() == pytest.approx(np.corrcoef(centred)[0, 1])


def test_ncc_of_a_flat_image_is_zero_with_finite_gradients():
    flat = torch.zeros_like(FIRST, requires_grad=True)
    score = ncc(flat, FIRST).sum()
    score.backward()
    assert score == 0
    assert flat.grad.isfinite().all()


def test_psnr_scales_integers():
    black = torch.zeros(3, 8, 8, dtype=torch.uint8)
    assert psnr(black, black + 1).item() == pytest.approx(20 * np.log10(255))


def test_ssim_equals_its_formula_on_one_window():
    x, y = FIRST[0, 0].numpy(), (FIRST + SECOND)[0, 0].numpy() / 2
    bell = np.exp(-((np.arange(11) - 5) ** 2) / (2 * 1.5**2))
    window = np.outer(bell, bell).ravel()
    mx, my = (np.average(z.ravel(), weights=window) for z in (x, y))
    (vx, cxy), (_, vy) = np.cov(x.ravel(), y.ravel(), aweights=window, ddof=0)
    expected = (2 * mx * my + 1e-4) * (2 * cxy + 9e-4) / ((mx**2 + my**2 + 1e-4) * (vx + vy + 9e-4))
    assert ssim(torch.tensor(x[None]), torch.tensor(y[None])).item() == pytest.approx(
        expected, 1e-5
    )


@pytest.mark.parametrize("metric", [ncc, psnr, ssim])
def test_one_value_per_image_and_no_broadcasting(metric):
    torch.testing.assert_close(metric(FIRST, SECOND)[1], metric(FIRST[1], SECOND[1]))
    with pytest.raises(ValueError, match="but truth is"):
        metric(FIRST, SECOND[0])
