"""Low-rank, sparse and noise penalties for `torchlr.solvers.DLAM`, each with its value and prox."""

from torchlr.solvers.general.penalties import *  # noqa: F403
from torchlr.solvers.steps.frames import to_columns, to_frames  # noqa: F401
