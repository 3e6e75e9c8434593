"""Runs a script in this process, as `python script.py` would, without importing torch again."""

import builtins
import contextlib
import io
import multiprocessing
import os
import sys
import types
from dataclasses import dataclass

import pytest
import torch

from ampsuite.compat.state import forget_compiled_code, isolated

FORK = multiprocessing.get_context("fork")


@dataclass
class Outcome:
    output: str
    raised: list[str]  # the exception's class and its bases
    message: str = ""

    @property
    def losses(self):
        """As printed; of the first rank, where there are two."""
        lines = (line.removeprefix("rank 0, ") for line in self.output.splitlines())
        return [line.split()[3].rstrip(",") for line in lines if line.startswith("step ")]


def outcome_of(work):
    # Not the harness's seed, so a script that does not seed itself is found out.
    with contextlib.redirect_stdout(io.StringIO()) as output, isolated(seed=1):
        try:
            work()
        except Exception as error:
            kinds = [kind.__name__ for kind in type(error).__mro__]
            return Outcome(output.getvalue(), kinds, str(error))
    return Outcome(output.getvalue(), [])


def forked(main, arguments, nprocs):
    """`torch.multiprocessing.spawn`, without importing torch anew in each rank."""
    answers = FORK.SimpleQueue()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"

    def rank_main(rank):
        torch.set_num_threads(1)  # a fork has none of its parent's OpenMP threads to wait for
        answers.put(vars(outcome_of(lambda: main(rank, *arguments))))

    ranks = [FORK.Process(target=rank_main, args=(rank,)) for rank in range(nprocs)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(90)
        rank.kill()
    assert [rank.exitcode for rank in ranks] == [0] * nprocs
    outcomes = [Outcome(**answers.get()) for _ in ranks]
    print(*(each.output for each in outcomes), sep="", end="")
    for each in outcomes:
        if each.raised:
            raise getattr(builtins, each.raised[0])(each.message)


def import_without_ampsuite(name, *arguments):
    assert name.partition(".")[0] != "ampsuite"
    return builtins.__import__(name, *arguments)


@pytest.fixture
def run_script(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("torch.multiprocessing.spawn", forked)
    monkeypatch.setattr(sys, "path", sys.path[:])

    def run(text):
        module = types.ModuleType("__main__")
        if "needs ampsuite" not in " ".join(text.partition("\n\n")[0].split("\n# ")):
            module.__builtins__ = {**vars(builtins), "__import__": import_without_ampsuite}
        monkeypatch.setitem(sys.modules, "__main__", module)
        forget_compiled_code()
        return outcome_of(lambda: exec(compile(text, "script.py", "exec"), vars(module)))

    return run
