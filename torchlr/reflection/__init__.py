"""Separating a reflection from the scene behind the glass, given several views."""

from torchlr.reflection.clord import CLORD
from torchlr.reflection.learned import ConvEdgeWeights, ConvPrior
from torchlr.reflection.motion import Motion, ParallaxMotion
from torchlr.reflection.result import Separation
from torchlr.reflection.shading import ShadingCorrection
