"""Published models that differ from principal component pursuit only in their penalties."""

import dataclasses
from dataclasses import field

from torch import nn

from torchlr.core import register
from torchlr.solvers.general.dlam import DLAM
from torchlr.solvers.general.penalties import (
    CappedL1,
    CappedNuclear,
    FixedRank,
    FrobeniusBall,
    Lp,
    Schatten,
    TruncatedNuclear,
)


@register("rmc", family="Completion")
class RMC(DLAM):
    """Convex robust matrix completion: `dlam`'s default penalties, with a slower schedule.

    Objective: `|L|_* + lambda |S|_1` subject to `A = L + S` where observed.

    Reference: Shang, Liu, Cheng, Cheng, "Robust principal component analysis with missing data",
    2014.

    Choose it: when many entries are missing, some of the rest are wrong, and the rank is unknown.

    Departures: S is updated before L, and lambda grows with the share of missing entries.
    """

    symmetric = True

    growth: float = 1.1


class _NonConvex(DLAM):
    symmetric, stationary = True, False

    growth: float = 1.25


class _KnownRank(_NonConvex):
    rank: int | None = None

    def __post_init__(self) -> None:
        if self.rank is not None:
            if not isinstance(self.low_rank, TruncatedNuclear):
                raise ValueError(f"rank= does not apply to low_rank={self.low_rank}")
            self.low_rank = dataclasses.replace(self.low_rank, rank=self.rank)
        super().__post_init__()


@register("fixed-rank", family="General model")
class FixedRankPCP(_KnownRank):
    """Robust PCA of a given rank: `dlam` with `FixedRank` and `L1`.

    Objective: `|S|_1` subject to `A = L + S` where observed, and `rank(L) <= rank`.

    Reference: Leow, Cheng, Zhang, Sim, Foo, "Background recovery by fixed-rank robust principal
    component analysis", 2013.

    Choose it: when you know the rank and want exactly that, with L not shrunk.

    Departures: It makes one sweep per update of the multiplier, where the paper has an inner loop.

    Args:
        rank: By default estimated.
    """

    low_rank: nn.Module = field(default_factory=FixedRank)


@register("partial-sum", family="General model")
class PartialSumPCP(_KnownRank):
    """Robust PCA that spares the leading singular values: `dlam` with `TruncatedNuclear` and `L1`.

    Objective: the sum of L's singular values after the first `rank`, plus `lambda |S|_1`, subject
    to `A = L + S` where observed.

    Reference: Oh, Kim, Tai, Bazin, Kweon, "Partial sum minimization of singular values in RPCA for
    low-level vision", 2013.

    Choose it: when you know the least rank and have few columns, which the nuclear norm shrinks.

    Args:
        rank: By default estimated.
    """

    low_rank: nn.Module = field(default_factory=TruncatedNuclear)


@register("capped", family="General model")
class CappedPCP(_NonConvex):
    """Robust PCA by capped norms: `dlam` with `CappedNuclear`, `CappedL1` and `FrobeniusBall`.

    Objective: `sum min(sigma_i(L), theta_1) + lambda sum min(|S_ij|, theta_2)` subject to
    `|A - L - S|_F <= delta` where observed.

    Reference: Sun, Xiang, Ye, "Robust principal component analysis via capped norms", 2013.

    Choose it: for noisy data, when large outliers and strong components must not be shrunk.

    Departures: It uses `dlam`'s iteration with each penalty's exact prox, not the paper's
    difference of convex functions or its greedy scheme.
    """

    low_rank: nn.Module = field(default_factory=CappedNuclear)
    sparse: nn.Module = field(default_factory=CappedL1)
    noise: nn.Module | None = field(default_factory=FrobeniusBall)


@register("schatten", family="General model")
class SchattenPCP(_NonConvex):
    """Robust PCA by Schatten-p and lq quasi-norms: `dlam` with `Schatten` and `Lp`.

    Objective: `sum sigma_i(L)^p + lambda sum |S_ij|^q` subject to `A = L + S` where observed, with
    `p = q = 1/2` by default.

    Reference: Wang, Wang, Hu, Yan, "Visual data denoising with a unified Schatten-p norm and lq
    norm regularized principal component pursuit", 2015.

    Choose it: when the rank or the share of outliers is too high for convex pursuit.

    Departures: It takes each penalty's exact prox, where the paper linearises and reweights.
    """

    low_rank: nn.Module = field(default_factory=Schatten)
    sparse: nn.Module = field(default_factory=Lp)
