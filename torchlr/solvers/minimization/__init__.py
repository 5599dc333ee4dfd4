"""Robust low-rank minimisation."""

from torchlr.solvers.minimization.brmf import BRMF
from torchlr.solvers.minimization.decolor import DECOLOR
from torchlr.solvers.minimization.drmf import DRMF
from torchlr.solvers.minimization.drmf_r import DRMFR
from torchlr.solvers.minimization.lrmf_mog import LRMFMoG
from torchlr.solvers.minimization.prmf import PRMF
from torchlr.solvers.minimization.regl1_alm import RegL1ALM
from torchlr.solvers.minimization.rrf import RRF
from torchlr.solvers.minimization.unn_bf import UNNBF
