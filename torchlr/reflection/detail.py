"""The last passes, at full size and a strip at a time: fine detail, and the final background."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchlr.ops.flow import extent, size_of
from torchlr.ops.warp import Warp
from torchlr.reflection.filters import blur, consensus, resize
from torchlr.reflection.photometry import Tone
from torchlr.reflection.sampling import gather, round_trip, to_grid, within

STRIP_PIXELS = 2**17
GLINT = 0.05  # a smaller correction of the background is more likely noise than reflection


class Source(NamedTuple):
    """The full-size views, and how to turn them into light at the reference's exposure.

    `order` lists the views with the reference first, as `gain`, `offset` and `aligned` do.
    """

    views: Tensor
    order: list[int]
    tone: Tone
    gain: Tensor
    offset: Tensor
    aligned: Tensor

    def reference(self) -> Tensor:
        return self.tone.to_light(self.views[:, self.order[0]])


def add_detail(source: Source, reflection: Tensor, warps: list[Warp]) -> Tensor:
    """The full-size reflection: the reduced one, plus the finer edges on which the views agree."""
    size, coarse = size_of(source.views), size_of(reflection)
    if size == coarse:
        return reflection
    reflection = resize(reflection, size, "bicubic")
    background, _ = _vote(source, reflection, *warps)
    voted, spread = _vote(source, background, *reversed(warps))
    detail = voted - reflection
    detail = detail - resize(resize(detail, (coarse[0] // 2, coarse[1] // 2)), size)
    signal = blur(detail.square().mean(1, keepdim=True), 1.5)
    return reflection.addcmul(detail, signal / (signal + 0.5 * blur(spread, 1.5).square() + 1e-7))


def final_layers(source: Source, reflection: Tensor, warps: list[Warp]) -> tuple[Tensor, Tensor]:
    """The reference without the reflection, which keeps all its sharpness.

    Where the other views agree on something else, as behind a glint or a clipped highlight, that
    takes its place. Returns the background and the reflection.
    """
    voted, spread = _vote(source, reflection, *warps)
    photo = source.reference()
    own = photo - reflection
    change = voted.minimum(photo) - own
    sigma = max(1.0, max(size_of(photo)) / 800)
    dissent = blur(change.abs().mean(1, keepdim=True), sigma).square()
    doubt = (2 * blur(spread, sigma) + 0.01).square()
    change = change * (dissent / (dissent + doubt))
    glints = (-change).clamp_min(0) * (dissent / (dissent + doubt + GLINT**2))
    return source.tone.to_values(own + change).clamp_min(0), reflection + glints


def _vote(source: Source, other_layer: Tensor, own: Warp, other: Warp) -> tuple[Tensor, Tensor]:
    """One layer as the median of the views less the other layer, and the views' spread about it."""
    there, other_back = own[:, 1:].flow(), other[:, 1:].inverse().flow()
    to_view = to_grid(there)
    onward = gather(other_back, to_view)
    to_other = to_grid(there + onward)
    shown = (
        round_trip(there, own[:, 1:].inverse().flow(), to_view) * within(to_view) * within(to_other)
    )
    shown = (4 * shown).clamp_max(1) * source.aligned[:, 1:, None, None, None]
    scale = 2 / extent(size_of(there), there)
    fields = torch.cat([there * scale, (there + onward) * scale, shown], 2)

    size = size_of(other_layer)
    columns = resize(fields, (fields.shape[-2], size[1]))
    across = (torch.arange(size[1]).to(there) + 0.5) * (2 / size[1]) - 1
    medians, spreads = [], []
    step = max(1, STRIP_PIXELS // size[1])
    for top in range(0, size[0], step):
        rows = torch.arange(top, min(top + step, size[0])).to(there) + 0.5
        place = (rows * (fields.shape[-2] / size[0]) - 0.5).clamp(0, fields.shape[-2] - 1)
        above, below = (columns.index_select(-2, p.long()) for p in (place, place.ceil()))
        strip = above.lerp(below, place.frac()[:, None])
        identity = torch.stack(torch.meshgrid(across, rows * (2 / size[0]) - 1, indexing="xy"))
        photo = source.views[:, source.order[0], :, top : top + step]
        votes = [source.tone.to_light(photo) - other_layer[:, :, top : top + step]]
        seen = torch.stack(
            [
                gather(source.views[:, v], strip[:, i, :2] + identity, "bicubic")
                for i, v in enumerate(source.order[1:])
            ],
            1,
        )
        light = source.offset[:, 1:].addcmul(source.tone.to_light(seen), source.gain[:, 1:])
        cleaned = light - gather(other_layer[:, None], strip[:, :, 2:4] + identity)
        first = votes[0][:, None]
        votes = torch.cat([first, first.lerp(cleaned, strip[:, :, 4:])], 1)
        medians.append(consensus(votes, first[:, 0]))
        spreads.append(consensus((votes - medians[-1][:, None]).abs().mean(2, keepdim=True), 1.0))
    return torch.cat(medians, -2), torch.cat(spreads, -2)
