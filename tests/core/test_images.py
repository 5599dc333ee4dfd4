import numpy as np
import pytest
import torch
from PIL import Image

from torchlr.core.images import as_image, as_images

BYTES = np.random.default_rng(0).integers(0, 256, (2, 6, 7, 3), dtype=np.uint8)
FLOATS = torch.from_numpy(BYTES).permute(0, 3, 1, 2) / 255

FORMS = {
    "uint8, channels last": BYTES,
    "uint8 tensor": torch.from_numpy(BYTES).permute(0, 3, 1, 2),
    "uint16": BYTES.astype(np.uint16) * 257,
    "big-endian": (BYTES.astype(np.uint16) * 257).astype(">u2"),
    "negative strides": BYTES[..., ::-1].copy()[..., ::-1],
    "read-only": np.broadcast_to(BYTES, BYTES.shape),
    "floats, channels last": FLOATS.permute(0, 2, 3, 1),
    "list of tensors": list(FLOATS),
    "list of pictures": [Image.fromarray(pixels) for pixels in BYTES],
    "pictures with alpha": [Image.fromarray(pixels).convert("RGBA") for pixels in BYTES],
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_floats(form):
    torch.testing.assert_close(as_images(FORMS[form]), FLOATS)


def test_precision_is_float32_or_wider():
    assert as_images(FLOATS.bfloat16()).dtype == torch.float32
    assert as_images(FLOATS.double()).dtype == torch.float64


def test_grey_and_palette_pictures():
    assert as_images(list(BYTES[..., 0])).shape == (2, 1, 6, 7)
    assert as_image(Image.fromarray(BYTES[0]).quantize()).allclose(FLOATS[0])


def test_a_batch_axis_only_where_allowed():
    assert as_images(FLOATS[None], batched=True).shape == (1, 2, 3, 6, 7)
    with pytest.raises(ValueError, match="must have shape"):
        as_images(FLOATS[None])


@pytest.mark.parametrize(
    ("images", "cause"),
    [
        (FLOATS * 255, "255"),
        (BYTES.astype(np.int64), "uint8"),
        (FLOATS.where(FLOATS > 0.1, torch.nan), "NaN"),
        (FLOATS.where(FLOATS > 0.1, -torch.inf), "infinity"),
        ([FLOATS[0], FLOATS[1, :, 1:]], r"views\[1\] is \(3, 5, 7\)"),
        (FLOATS[:, 0], "channel axis"),
        (FLOATS[:0], "empty"),
        ([], "empty"),
        (["a.png", "b.png"], "torchlr.io"),
    ],
)
def test_bad_input_names_its_cause(images, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        as_images(images, "views")
