"""Seeded synthetic problems with known answers."""

from torchlr.data.cdnet import CDnetDataset, LabelledClip
from torchlr.data.clips import CHALLENGES, Clip, synthetic_clip
from torchlr.data.scenes import ReflectionScene, reflection_scene

__all__ = [
    "CHALLENGES",
    "CDnetDataset",
    "Clip",
    "LabelledClip",
    "Planted",
    "ReflectionScene",
    "planted_matrix",
    "reflection_scene",
    "synthetic_clip",
]
from torchlr.data.folders import BurstFolder, BurstItem, ClipFolder, MatrixFolder, MatrixItem
from torchlr.data.generated import Generated, collate
from torchlr.data.matrices import Planted, planted_matrix
