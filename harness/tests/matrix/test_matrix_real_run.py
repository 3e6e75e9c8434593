"""What the other tests' stand-in cannot show: that a cell and the real runner agree."""

import sys
from pathlib import Path

import pytest

from ampsuite.common.paths import child_environment
from ampsuite.errors import UserError
from ampsuite.matrix.cells import Cell
from ampsuite.matrix.envs.environments import Prepared
from ampsuite.matrix.envs.uv import Unavailable


def run(**cell):
    return Cell(**cell).run(Prepared(Path(sys.executable), child_environment()))


def test_a_selection_that_matches_nothing_is_bad_input_and_no_broken_environment():
    with pytest.raises(UserError, match=r"^no case 'fused-adam\[none\]'") as raised:
        run(channel="latest", options=("-n0", "--case", "fused-adam[none]"))
    assert not isinstance(raised.value, Unavailable)
