"""What is known about the watched run, and where the checks leave their findings."""

import ctypes
import dataclasses
import itertools
import threading
import weakref
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ampsuite.compat.tensors import SIXTEEN_BIT
from ampsuite.diagnose.doctor.findings import Finding, Seen, check_ids
from ampsuite.diagnose.doctor.observe.budget import Budget
from ampsuite.diagnose.doctor.observe.events import (
    Backward,
    Call,
    Forward,
    Optimizer,
    Scale,
    WatchedScaler,
)
from ampsuite.diagnose.doctor.observe.ledger import Ledger
from ampsuite.diagnose.doctor.observe.lineage import Op
from ampsuite.diagnose.doctor.observe.listener import Broadcast
from ampsuite.diagnose.doctor.observe.readback import Readback
from ampsuite.diagnose.doctor.observe.spying import Guard
from ampsuite.diagnose.doctor.observe.trail import Trail
from ampsuite.diagnose.sites import Site

_MOST_SITES_A_CAUSE = 8


class Ruling(NamedTuple):
    """The leading arguments of `WatchedRun.report`."""

    cause: str
    site: Site
    evidence: str
    situation: str = ""
    remedy: str = ""
    scenario: str = ""


@dataclass
class PendingFinding:
    finding: Finding
    order: float
    holds: Callable[[], bool]  # some patterns prove harmful, or harmless, only later


@dataclass(slots=True)
class Provenance:
    """Where a parameter was made, frozen and cast."""

    born: tuple[Site, ...]
    serial: int
    frozen_at: Site | None = None
    cast_at: Site | None = None


class _Thread(threading.local):
    def __init__(self) -> None:
        self.modules: list[torch.nn.Module] = []


class WatchedRun:
    def __init__(self) -> None:
        self.guard = Guard()
        self.budget = Budget()
        self.ledger = Ledger()
        self.readback = Readback(self.guarded)
        self.trail = Trail(self.readback)
        self.tell = Broadcast(self.guarded)
        self.thread = _Thread()
        self.tick = itertools.count(1).__next__
        self.seen = Seen()
        self.notes: dict[str, None] = {}

        self.optimizers: dict[int, Optimizer] = {}
        self.scalers: weakref.WeakKeyDictionary[Any, WatchedScaler] = weakref.WeakKeyDictionary()
        self.disabled_scaler_at: Site | None = None
        self.forwards: deque[Forward] = deque(maxlen=64)
        self.backwards: deque[Backward] = deque(maxlen=16)
        # By id: a weak reference would stop torch from swapping a parameter, and an attribute
        # would be saved with it. A new parameter overwrites a dead one's entry.
        self.provenance: dict[int, Provenance] = {}
        self.weights_loaded: Call | None = None

        self.step = 1  # the one under way
        self.steps_done = 0
        self.last_step_at = 0  # by the clock, `tick`
        self.tracing = False
        self.ended_badly = False
        self.crash: str | None = None
        self.compiled = False
        self.in_backward = self.in_clip = self.in_step = self.in_zero_grad = False
        self.cache_watch = False  # whether a check wants to hear of every module call
        self.on_news: Callable[[], None] = lambda: None
        self.sightings: dict[tuple[str, Site], PendingFinding] = {}
        self._last_error = 0
        self.explained_errors: deque[str] = deque(maxlen=16)

    def guarded(self, function: Callable[..., Any], *args: Any) -> None:
        """An error in one check must not stop the others."""
        try:
            function(*args)
        except Exception as fault:
            self.guard.note(fault)

    def report(
        self,
        cause: str,
        site: Site,
        evidence: str,
        situation: str = "",
        remedy: str = "",
        scenario: str = "",
        *,
        step: int | None = None,
        holds: Callable[[], bool] | None = None,
        explains: BaseException | None = None,
        latest: bool = False,
    ) -> PendingFinding | None:
        if explains is not None:
            self.explain(explains)
        sighting = self.sightings.get((cause, site))
        if sighting is not None:
            if latest:  # one ongoing fault, whose figures have moved on
                sighting.finding = dataclasses.replace(
                    sighting.finding, evidence=evidence, step=self.step
                )
            elif explains is None:  # an error is the end of a sighting that was already counted
                count = sighting.finding.count + 1
                sighting.finding = dataclasses.replace(sighting.finding, count=count)
            sighting.holds = sighting.holds if holds else _always
            return sighting
        if sum(known == cause for known, _ in self.sightings) >= _MOST_SITES_A_CAUSE:
            return None
        check_ids([cause])
        finding = Finding(cause, site.file, site.line, step or self.step, evidence)
        finding = dataclasses.replace(
            finding, situation=situation, remedy=remedy, scenario=scenario
        )
        sighting = self.sightings[cause, site] = PendingFinding(
            finding, self.tick(), holds or _always
        )
        self.on_news()
        return sighting

    def saw_precision(self, dtype: torch.dtype | None) -> None:
        if dtype in SIXTEEN_BIT and SIXTEEN_BIT[dtype] not in self.seen.precisions:
            self.seen.precisions.append(SIXTEEN_BIT[dtype])

    def saw_scale(self, value: float) -> None:
        seen = self.seen
        seen.lowest_scale = value if seen.lowest_scale is None else min(value, seen.lowest_scale)
        seen.highest_scale = max(value, seen.highest_scale or value)

    def explain(self, error: BaseException) -> None:
        self.explained_errors.append(headline(error))

    def has_found(self, *causes: str) -> bool:
        return any(cause in causes and each.holds() for (cause, _), each in self.sightings.items())

    def findings(self) -> list[Finding]:
        ordered = sorted(self.sightings.values(), key=lambda each: each.order)
        return [each.finding for each in ordered if each.holds()]

    def failed(self, error: BaseException, op: Op | None = None) -> None:
        """An error passes several wrappers on its way out, and is judged at the first."""
        identity = hash((id(error), type(error), self.step))
        if isinstance(error, Exception) and identity != self._last_error:
            self._last_error = identity
            if headline(error) not in self.explained_errors:
                self.tell.on_error(error, op)

    def suspect(self, reason: str, times: int = 16) -> None:
        self.budget.suspect(reason, times)
        self.readback.eager = self.budget.suspicious

    def optimizer(self, optimizer: Any, made_at: Site | None = None) -> Optimizer:
        key = id(optimizer)
        if key not in self.optimizers:
            ref = weakref.ref(optimizer, lambda _: self._forget(key))
            self.optimizers[key] = Optimizer(ref, type(optimizer).__name__, self.tick(), made_at)
            self.enrol()
        return self.optimizers[key]

    def enrol(self) -> None:
        self.ledger.enrol(list(self.optimizers.values()))

    def _forget(self, key: int) -> None:
        """Lets a deleted model's memory go. The collector may call this at any moment."""
        gone = self.optimizers.pop(key, None)
        if gone is not None:
            gone.slots = []
            self.release_iteration()
            self.ledger.slots = {
                id(slot.param): slot
                for each in list(self.optimizers.values())
                for slot in each.slots
            }

    def release_iteration(self) -> None:
        """Lets go of the tensors and graphs that were kept for the step just made."""
        self.trail.drop_finished_iteration()
        self.trail.returned = {}
        for backward in list(self.backwards):
            if backward.serial < self.last_step_at:
                backward.roots = ()

    def disown_tensors(self) -> None:
        """For a forked child, where freeing a CUDA event or pinned memory aborts the process."""
        roots = [backward.roots for backward in self.backwards]
        held = [self.readback.take_pending(), self.trail.lineage(), roots]
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(held))  # never freed, not even at exit
        self.trail.clear()

    def scaler(self, scaler: Any, made_at: Site | None = None) -> WatchedScaler:
        known = self.scalers.get(scaler)
        if known is None:
            serial, self.seen.has_scaler = self.tick(), True
            known = self.scalers[scaler] = WatchedScaler(serial, made_at, Scale(serial))
        return known

    def models(self, since: int = 0) -> list[torch.nn.Module]:
        """The outermost modules that ran lately, or since this moment."""
        modules = (each.module() for each in reversed(self.forwards) if each.serial > since)
        return list({id(module): module for module in modules if module is not None}.values())

    def cast_at(self, params: list[torch.Tensor], optimizer: Optimizer) -> Site:
        """The line at which most of these parameters got their dtype."""
        known = filter(None, (self.provenance.get(id(param)) for param in params))
        places = Counter(each.cast_at or next(iter(each.born), None) for each in known)
        site = places.most_common(1)[0][0] if places else None
        return site or optimizer.made_at or self.backwards[-1].site

    def name_of(self, thing: Any) -> str:
        """A module, parameter or buffer as the user knows it."""
        for model in self.models():
            for named in (model.named_modules, model.named_parameters, model.named_buffers):
                for name, each in named():
                    if each is thing and name:
                        kind = f" ({type(each).__name__})" * isinstance(each, torch.nn.Module)
                        return f"`{name}`{kind}"
        if isinstance(thing, torch.Tensor):
            return f"a tensor of shape {list(thing.shape)}"
        return f"`{type(thing).__name__}`"


def headline(error: BaseException) -> str:
    lines = str(error).strip().splitlines() or [""]
    # A launcher's error quotes its worker's traceback, whose last line is the news.
    text = lines[-1 if "Traceback (most recent call last):" in lines else 0][:300]
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def _always() -> bool:
    return True
