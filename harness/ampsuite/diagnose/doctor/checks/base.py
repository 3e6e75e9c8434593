"""What a check is."""

from ampsuite.diagnose.doctor.observe.listener import Listener
from ampsuite.diagnose.doctor.observe.run import WatchedRun
from ampsuite.diagnose.doctor.observe.spying import Spies


class Check(Listener):
    """Hears of events, and reports through `self.run`."""

    def __init__(self, run: WatchedRun) -> None:
        self.run = run

    def install(self, spies: Spies) -> None:
        """For a check that needs a watchpoint of its own."""
