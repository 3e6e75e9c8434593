"""Calling an object in another process."""

import os
import sys
from contextlib import closing

import pytest

from ampsuite.common.remote import Remote, RemoteError
from ampsuite.errors import UserError

SOURCE = """
import os, sys, time
from ampsuite.errors import UserError

class Counter:
    def __init__(self, count):
        self.count = count
    def add(self, more):
        print("printing and reading are harmless", sys.stdin.read())
        self.count += more
        return self.count
    def refuse(self):
        raise UserError("bad input")
    def crash(self):
        if os.fork() == 0:  # holds the socket open, as a DataLoader's worker would
            time.sleep(3)
            os._exit(0)
        raise KeyError("lost")
    def hang(self):
        time.sleep(60)
    def shadowed(self):
        import text
        return text.WHOSE
"""


@pytest.fixture
def counter(tmp_path):
    (tmp_path / "counter.py").write_text(SOURCE)
    (tmp_path / "text.py").write_text("WHOSE = 'theirs'")
    variables = os.environ | {"PYTHONPATH": str(tmp_path)}
    with closing(Remote(sys.executable, "counter:Counter", 10, variables=variables)) as remote:
        yield remote


def test_the_object_keeps_its_state_and_outlives_bad_input(counter):
    assert counter.call("add", 1) == 11
    with pytest.raises(UserError, match="bad input"):
        counter.call("refuse")
    assert counter.call("add", 2) == 13


def test_no_module_of_ours_shadows_the_users(counter):
    assert counter.call("shadowed") == "theirs"


def test_a_death_is_told_with_its_error(counter):
    with pytest.raises(RemoteError, match=r"exited with status 1 after printing .KeyError: 'lost'"):
        counter.call("crash", seconds=2.5)


def test_a_hang_ends_at_the_limit(counter):
    with pytest.raises(RemoteError, match=r"no answer in 0\.2 s"):
        counter.call("hang", seconds=0.2)
