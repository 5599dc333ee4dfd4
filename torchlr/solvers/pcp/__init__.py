"""Principal component pursuit."""

from torchlr.solvers.pcp.adm import ADM
from torchlr.solvers.pcp.apg import APG
from torchlr.solvers.pcp.blws import BLWS
from torchlr.solvers.pcp.ealm import EALM
from torchlr.solvers.pcp.fpcp import FPCP
from torchlr.solvers.pcp.ialm import IALM
from torchlr.solvers.pcp.ladmap import LADMAP
from torchlr.solvers.pcp.lmafit import LMaFit
from torchlr.solvers.pcp.lsadm import LSADM
