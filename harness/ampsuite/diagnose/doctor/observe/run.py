"""The events of a watched run, and the state that observers and checks share."""

import ctypes
import dataclasses
import functools
import itertools
import threading
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ampsuite.compat import frameworks
from ampsuite.compat.tensors import SIXTEEN_BIT
from ampsuite.diagnose.doctor.advice import Setup
from ampsuite.diagnose.doctor.diagnosis import Finding, Seen, check_ids
from ampsuite.diagnose.doctor.observe.events import (
    Backward,
    Call,
    Forward,
    Optimizer,
    Scale,
    StepAttempt,
    WatchedScaler,
)
from ampsuite.diagnose.doctor.observe.ledger import Ledger, Slot
from ampsuite.diagnose.doctor.observe.op_log import Lineage, Op, OpLog
from ampsuite.diagnose.doctor.observe.overhead import Budget, Readback
from ampsuite.diagnose.doctor.observe.spying import Guard, Spies
from ampsuite.diagnose.sites import Site

_MOST_SITES_PER_CAUSE = 8


class Listener:
    """The events. A subclass receives one by overriding its method; a misspelt name is an error."""

    OPS: frozenset[str] = frozenset()  # the names of the ops that `on_op` receives

    def __init_subclass__(cls) -> None:
        unknown = [name for name in vars(cls) if name.startswith("on_") and name not in EVENTS]
        if unknown:
            raise TypeError(f"{cls.__name__}.{unknown[0]} is no event of Listener")

    # In the order of a healthy iteration.
    def on_work_begins(self) -> None: ...
    def on_iteration_begins(self) -> None: ...
    def on_forward(self, forward: Forward, module: torch.nn.Module, inputs: Any) -> None: ...
    def on_module(self, module: torch.nn.Module) -> None: ...
    def on_op(self, op: Op) -> None: ...
    def on_loss_scaled(self, loss: torch.Tensor, scaled: torch.Tensor) -> None: ...
    def on_backward_begins(self, backward: Backward) -> None: ...
    def on_backward_ends(self, backward: Backward, error: BaseException | None) -> None: ...
    def on_edit_begins(self, site: Site) -> None: ...
    def on_gradient_to_be_assigned(self, param: torch.Tensor, value: Any) -> None: ...
    def on_gradient_assigned(self, param: torch.Tensor, value: Any) -> None: ...
    def on_edits_end(self) -> None: ...
    def on_norm_clipped(self, slots: list[Slot], norm: Any, limit: float, site: Site) -> None: ...
    def on_unscale_begins(self, optimizer: Optimizer) -> None: ...
    def on_step_begins(self, step: StepAttempt) -> None: ...
    def on_step_ends(self, step: StepAttempt) -> None: ...
    def on_scheduler_stepped(self, scheduler: Any) -> None: ...

    # From a GPU, these come late.
    def on_step_settled(self, step: StepAttempt) -> None: ...
    def on_scale_updated(self, scaler: WatchedScaler, old: Scale, new: Scale) -> None: ...

    # From one check to another.
    def on_zero_loss(self, loss: torch.Tensor, lineage: Lineage) -> None: ...
    def on_weights_nonfinite(self, evidence: str) -> None: ...
    def on_fp16_update_failed(self, step: StepAttempt, halves: list[torch.Tensor]) -> None: ...

    # At any time.
    def on_optimizer_made(self, optimizer: Optimizer) -> None: ...
    def on_optimizer_loaded(self, optimizer: Optimizer, state: Any, fused: list[Any]) -> None: ...
    def on_scaler_load_refused(self, state: Any, error: BaseException) -> None: ...
    def on_scaler_refused(self, method: str, step: StepAttempt, error: Exception) -> None: ...
    def on_update_refused(self, scaler: WatchedScaler, site: Site, error: Exception) -> None: ...
    def on_scaled_for_engine(self, scale: Scale, site: Site) -> None: ...
    def on_compile(self, site: Site) -> None: ...
    def on_error(self, error: Exception, op: Op | None) -> None: ...
    def on_finish(self) -> None: ...


EVENTS = frozenset(name for name in vars(Listener) if name.startswith("on_"))


class Broadcast(Listener):
    """Passes each event on to those that have subscribed, in the order in which they did."""

    def __init__(self, guarded: Callable[..., None]) -> None:
        self._guarded = guarded
        self._methods: dict[str, list[Callable[..., None]]] = {event: [] for event in EVENTS}
        # The tracer calls these itself, since most ops have no listener and must stay cheap.
        self.op_listeners: dict[str, list[Listener]] = {}
        for event, methods in self._methods.items():
            setattr(self, event, functools.partial(self._call_each, methods))

    def subscribe(self, listener: Listener) -> None:
        for event, methods in self._methods.items():
            if getattr(type(listener), event) is not getattr(Listener, event):
                methods.append(getattr(listener, event))
        for name in listener.OPS:
            self.listen(listener, name)

    def listen(self, listener: Listener, op_name: str) -> None:
        if listener not in self.op_listeners.setdefault(op_name, []):
            self.op_listeners[op_name].append(listener)

    def _call_each(self, methods: list[Callable[..., None]], *args: Any) -> None:
        for method in methods:
            self._guarded(method, *args)


class Fault(NamedTuple):
    """The leading arguments of `WatchedRun.report`."""

    cause: str
    site: Site
    evidence: str
    situation: str = ""
    remedy: str = ""
    scenario: str = ""


@dataclass
class PendingFinding:
    """A reported finding, which is printed only if it still holds at the end."""

    finding: Finding
    order: float
    holds: Callable[[], bool]  # some patterns prove harmful, or harmless, only later


@dataclass(slots=True)
class ParameterOrigin:
    """Where a parameter was made, frozen and cast."""

    made_at: tuple[Site, ...]
    serial: int
    frozen_at: Site | None = None
    cast_at: Site | None = None


class _Thread(threading.local):
    def __init__(self) -> None:
        self.modules: list[torch.nn.Module] = []


class WatchedRun:
    """What is known about the run so far, and where the checks leave their findings."""

    def __init__(self) -> None:
        self.guard = Guard()
        self.budget = Budget()
        self.ledger = Ledger()
        self.readback = Readback(self.guarded)
        self.op_log = OpLog(self.readback)
        self.events = Broadcast(self.guarded)
        self.thread = _Thread()
        self.tick = itertools.count(1).__next__
        self.seen = Seen()
        self.setup = Setup()
        self.notes: dict[str, None] = {}

        self.optimizers: dict[int, Optimizer] = {}
        self.scalers: weakref.WeakKeyDictionary[Any, WatchedScaler] = weakref.WeakKeyDictionary()
        self.policy_dtype: torch.dtype | None = None  # what FSDP or DeepSpeed casts the model to
        self.disabled_scaler_at: Site | None = None
        self.forwards: deque[Forward] = deque(maxlen=64)
        self.backwards: deque[Backward] = deque(maxlen=16)
        # By id: a weak reference would stop torch from swapping a parameter, and an attribute
        # would be saved with it. A new parameter overwrites a freed one's entry.
        self.origins: dict[int, ParameterOrigin] = {}
        self.weights_loaded: Call | None = None

        self.step = 1  # the one under way
        self.steps_done = 0
        self.last_step_at = 0  # by the clock, `tick`
        self.tracing = False
        self.ended_badly = False
        self.crash: str | None = None
        self.compiled = False
        self.in_backward = self.in_clip = self.in_step = self.in_zero_grad = False
        self.cache_watch = False  # whether a check wants to receive every module call
        self.on_change: Callable[[], None] = lambda: None
        self.pending: dict[tuple[str, Site], PendingFinding] = {}
        self._node_hooks: list[Any] = []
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
        """Records a finding, or counts it again if this cause is already known at this line.

        `holds` is asked at the end whether the pattern did harm. `explains` is an error that the
        finding accounts for. With `latest`, a repeat replaces the evidence and is not counted.
        """
        if explains is not None:
            self.explain(explains)
        pending = self.pending.get((cause, site))
        if pending is not None:
            if latest:  # one ongoing fault, whose figures have moved on
                pending.finding = dataclasses.replace(
                    pending.finding, evidence=evidence, step=self.step
                )
            elif explains is None:  # an error is the end of a pending that was already counted
                count = pending.finding.count + 1
                pending.finding = dataclasses.replace(pending.finding, count=count)
            pending.holds = pending.holds if holds else _always
            return pending
        if sum(known == cause for known, _ in self.pending) >= _MOST_SITES_PER_CAUSE:
            return None
        check_ids([cause])
        details: dict[str, Any] = {"situation": situation, "remedy": remedy, "scenario": scenario}
        finding = Finding(cause, site.file, site.line, step or self.step, evidence, **details)
        pending = self.pending[cause, site] = PendingFinding(finding, self.tick(), holds or _always)
        self.on_change()
        return pending

    def note(self, text: str) -> None:
        """Adds a remark that is no finding. Each is printed once."""
        self.notes[text] = None

    def saw_precision(self, dtype: torch.dtype | None) -> None:
        if dtype in SIXTEEN_BIT and SIXTEEN_BIT[dtype] not in self.seen.precisions:
            self.seen.precisions.append(SIXTEEN_BIT[dtype])

    def hook_node(self, node: Any, hook: Callable[..., None], *leading: Any) -> None:
        """Calls `hook(*leading, outgoing, incoming)` with the node's gradients, for one pass."""
        handle = node.register_hook(lambda *gradients: self.guard.call(hook, *leading, *gradients))
        self._node_hooks.append(handle)

    def unhook_nodes(self) -> None:
        while self._node_hooks:
            self._node_hooks.pop().remove()

    def note_framework(self) -> None:
        """Called where a framework would be on the stack, if one runs the training."""
        if self.steps_done < 2:
            self.setup.framework = frameworks.calling_framework() or self.setup.framework

    def saw_scale(self, value: float) -> None:
        seen = self.seen
        seen.lowest_scale = value if seen.lowest_scale is None else min(value, seen.lowest_scale)
        seen.highest_scale = max(value, seen.highest_scale or value)

    def explain(self, error: BaseException) -> None:
        self.explained_errors.append(headline(error))

    def is_unexplained(self, error: BaseException) -> bool:
        """Whether the error is still to be judged. Running out of memory never is."""
        return headline(error) not in self.explained_errors and "out of memory" not in str(error)

    def has_found(self, *causes: str) -> bool:
        return any(cause in causes and each.holds() for (cause, _), each in self.pending.items())

    def findings(self) -> list[Finding]:
        ordered = sorted(self.pending.values(), key=lambda each: each.order)
        return [each.finding for each in ordered if each.holds()]

    def failed(self, error: BaseException, op: Op | None = None) -> None:
        """An error passes several wrappers on its way out, and is judged at the first."""
        identity = hash((id(error), type(error), self.step))
        if isinstance(error, Exception) and identity != self._last_error:
            self._last_error = identity
            if headline(error) not in self.explained_errors:
                self.events.on_error(error, op)

    def suspect(self, reason: str, times: int = 16) -> None:
        """Traces every op for a few steps, and allows waiting for the GPU meanwhile."""
        self.budget.suspect(reason, times)
        self.readback.eager = self.budget.suspicious

    def optimizer(self, optimizer: Any, made_at: Site | None = None) -> Optimizer:
        """The doctor's record of an optimizer, made on first sight."""
        key = id(optimizer)
        if key not in self.optimizers:
            ref = weakref.ref(optimizer, lambda _: self._forget(key))
            self.optimizers[key] = Optimizer(ref, type(optimizer).__name__, self.tick(), made_at)
            self.track_parameters()
        return self.optimizers[key]

    def track_parameters(self) -> None:
        self.ledger.track_parameters(list(self.optimizers.values()))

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
        self.op_log.drop_finished_iteration()
        self.op_log.returned = {}
        for backward in list(self.backwards):
            if backward.serial < self.last_step_at:
                backward.roots = ()

    def disown_tensors(self) -> None:
        """For a forked child, where freeing a CUDA event or pinned memory aborts the process."""
        roots = [backward.roots for backward in self.backwards]
        held = [self.readback.take_pending(), self.op_log.lineage(), roots]
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(held))  # never freed, not even at exit
        self.op_log.clear()

    def scaler(self, scaler: Any, made_at: Site | None = None) -> WatchedScaler:
        """The doctor's record of a scaler, made on first sight."""
        known = self.scalers.get(scaler)
        if known is None:
            serial = self.tick()
            self.seen.has_scaler = self.setup.has_scaler = True
            self.note_framework()
            known = self.scalers[scaler] = WatchedScaler(serial, made_at, Scale(serial))
        return known

    def models(self, since: int = 0) -> list[torch.nn.Module]:
        """The outermost modules that ran lately, or since this moment."""
        modules = (each.module() for each in reversed(self.forwards) if each.serial > since)
        return list({id(module): module for module in modules if module is not None}.values())

    def cast_at(self, params: list[torch.Tensor], optimizer: Optimizer) -> Site:
        """The line at which most of these parameters got their dtype."""
        known = filter(None, (self.origins.get(id(param)) for param in params))
        places = Counter(each.cast_at or next(iter(each.made_at), None) for each in known)
        site = places.most_common(1)[0][0] if places else None
        return site or optimizer.made_at or self.backwards[-1].site

    def running_statistics(self) -> Iterator[torch.Tensor]:
        """The buffers in which the models' norm layers keep their means and variances."""
        for model in self.models():
            yield from (buffer for name, buffer in model.named_buffers() if "running_" in name)

    def name_in_model(self, thing: Any) -> str | None:
        """The name of a module, parameter or buffer, if a model that ran lately holds it."""
        for model in self.models():
            for named in (model.named_modules, model.named_parameters, model.named_buffers):
                for name, each in named():
                    if each is thing and name:
                        kind = f" ({type(each).__name__})" * isinstance(each, torch.nn.Module)
                        return f"`{name}`{kind}"
        return None

    def name_of(self, thing: Any) -> str:
        """A module or a tensor as the user knows it."""
        if name := self.name_in_model(thing):
            return name
        if isinstance(thing, torch.Tensor):
            return f"a tensor of shape {list(thing.shape)}"
        return f"`{type(thing).__name__}`"


def headline(error: BaseException) -> str:
    """An error's type and the line of its message that matters."""
    lines = str(error).strip().splitlines() or [""]
    # A launcher's error quotes its worker's traceback, whose last line is the error itself.
    text = lines[-1 if "Traceback (most recent call last):" in lines else 0][:300]
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def _always() -> bool:
    return True


class Check(Listener):
    """Receives events, and reports through `self.run`."""

    def __init__(self, run: WatchedRun) -> None:
        self.run = run

    def install(self, spies: Spies) -> None:
        """For a check that needs a watchpoint of its own."""
