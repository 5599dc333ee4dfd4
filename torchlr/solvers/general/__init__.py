"""The survey's general model and its presets."""

from torchlr.solvers.general.dlam import DLAM
from torchlr.solvers.general.presets import RMC, CappedPCP, FixedRankPCP, PartialSumPCP, SchattenPCP
