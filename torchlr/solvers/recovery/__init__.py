"""Robust subspace recovery."""

from torchlr.solvers.recovery.roc_pca import ROCPCA
from torchlr.solvers.recovery.rosl import ROSL
from torchlr.solvers.recovery.rosl_plus import ROSLPlus
from torchlr.solvers.recovery.rosure import RoSuRe
