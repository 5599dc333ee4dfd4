"""Principal component pursuit."""

from torchlr.solvers.pcp.ialm import IALM
