"""What a check is."""

from ampsuite.diagnose.doctor.observe.listener import Listener
from ampsuite.diagnose.doctor.observe.patching import Patches
from ampsuite.diagnose.doctor.observe.run import WatchedRun


class Check(Listener):
    """Hears of events, and reports through `self.run`."""

    def __init__(self, run: WatchedRun) -> None:
        self.run = run

    def install(self, patches: Patches) -> None:
        """For a check that needs a watchpoint of its own."""
