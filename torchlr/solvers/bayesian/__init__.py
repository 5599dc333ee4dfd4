"""Bayesian robust PCA."""

from torchlr.solvers.bayesian.brpca import BRPCA
from torchlr.solvers.bayesian.fvbrpca import FVBRPCA
from torchlr.solvers.bayesian.mog_rpca import MoGRPCA
from torchlr.solvers.bayesian.samf import SAMF
from torchlr.solvers.bayesian.vbrpca import VBRPCA
from torchlr.solvers.bayesian.vbse import VBSE
