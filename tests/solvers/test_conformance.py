import pytest

import torchlr
from torchlr.testing import check_solver


@pytest.mark.parametrize("name", torchlr.list_solvers())
def test_conforms(name):
    check_solver(name)
