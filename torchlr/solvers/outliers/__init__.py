"""Robust PCA with other models of the outliers."""

from torchlr.solvers.outliers.dmd import DMD
from torchlr.solvers.outliers.irls import IRLS
from torchlr.solvers.outliers.lhr import LHR
from torchlr.solvers.outliers.lpcp import LPCP
from torchlr.solvers.outliers.outlier_pursuit import OutlierPursuit
from torchlr.solvers.outliers.spacorr import SpaCorr
from torchlr.solvers.outliers.spactrl import SpaCtrl
