"""Matrix solvers, one folder per family and one file per algorithm."""

from torchlr.core.registry import get_solver, list_solvers
from torchlr.solvers.basic import *
from torchlr.solvers.bayesian import *
from torchlr.solvers.completion import *
from torchlr.solvers.general import *
from torchlr.solvers.learned_threshold import ConvolutionalThreshold
from torchlr.solvers.minimization import *
from torchlr.solvers.nonnegative import *
from torchlr.solvers.outliers import *
from torchlr.solvers.pcp import *
from torchlr.solvers.projection import *
from torchlr.solvers.recovery import *
from torchlr.solvers.stable import *
from torchlr.solvers.tracking import *
