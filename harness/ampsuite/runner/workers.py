"""The controller's care of xdist's workers: which GPU each gets, and what its death means."""

import itertools
from pathlib import Path
from typing import Any

import pytest

from ampsuite.runner.last_words import LastWords
from ampsuite.runner.machine import Placement
from ampsuite.runner.plan import load_plan

BROKEN_ENVIRONMENT = 2


class Workers:
    def __init__(self, placement: Placement, scratch: Path) -> None:
        self.placement, self.scratch = placement, scratch
        self.died_outside_a_case = False
        self._seats: dict[str, int] = {}
        self._collected: list[Any] = []

    def settings(self, seat: int) -> dict[str, Any]:
        variables = self.placement.variables(seat)
        return {
            "device": self.placement.device,
            "scratch": str(self.scratch),
            "variables": variables,
        }

    def last_words(self, node: Any) -> LastWords:
        return LastWords(self.scratch, node.workerinput["workerid"])

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        """A replacement takes the seat, and so the GPU, of the worker that died."""
        seat = next(each for each in itertools.count() if each not in self._seats.values())
        self._seats[node.workerinput["workerid"]] = seat
        node.workerinput["ampsuite"] = self.settings(seat)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any, error: object) -> None:
        self._seats.pop(node.workerinput["workerid"], None)
        blamed = error and self.last_words(node).blame_its_import()
        if error and not blamed and node not in self._collected and not load_plan(self.scratch):
            self.died_outside_a_case = True
            pytest.exit("a worker died while importing torch or the cases", BROKEN_ENVIRONMENT)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, node: Any) -> None:
        self._collected.append(node)
