"""Runs a trial and its twin, and says what differs that nothing excuses."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from ampsuite import twin as twins
from ampsuite.compat.op_tracing import RoundingNoise
from ampsuite.sweep.observe import Outcome, Refusal, footprint, observe
from ampsuite.sweep.trial import SHORT, Trial

_NOISY_RUNS = 10
_HALVES = (torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class Difference:
    kind: str
    text: str  # free of measurements, so that it is the same in every run
    place: tuple[int, int] = (0, 0)  # outputs or gradients, and which of them
    allowed: float = 0.0  # the distance from the twin that the dtypes explain
    expected: str = ""  # source text: the dtypes that would do, or the exception's type
    message: str = ""  # torch's own, or the parts of the state that leaked
    dtype: torch.dtype | None = None  # the one that is wrong


@dataclass(frozen=True)
class Judgement:
    difference: Difference | None = None
    passed_over: str = ""  # why nothing could be compared
    result: str = ""  # the first floating output's dtype, or "refused"


def twin_of(trial: Trial) -> Trial:
    return without_amp(trial) if trial.way.against_fp32 else trial


def without_amp(trial: Trial) -> Trial:
    sample = trial.sample
    if sample.plain:
        sample = dataclasses.replace(sample, body=sample.plain)
    return dataclasses.replace(trial, sample=sample, amp=None, dtypes=trial.fp32)


class Judge:
    """Keeps the twins' outcomes, which the trials of a subject share."""

    def __init__(self, announce: Callable[[Trial, bool], None]) -> None:
        self._announce = announce  # is told of each run before it, in case it never ends
        self._twin = functools.lru_cache(maxsize=8)(functools.partial(self._run, tried=False))
        self._noisy = functools.lru_cache(maxsize=2 * _NOISY_RUNS)(self._noisy_run)

    def _run(self, trial: Trial, tried: bool, blamed: bool = False) -> Outcome:
        self._announce(trial, blamed)
        return observe(trial, tried)

    def _noisy_run(self, trial: Trial, precision: torch.dtype, seed: int) -> Outcome:
        with RoundingNoise(precision, seed):
            return self._run(trial, tried=False)

    def judge(self, trial: Trial, must_accept: bool = False) -> Judgement:
        """`must_accept`: models give the subject such operands, whatever it does without AMP."""
        twin = self._twin(twin_of(trial))
        if twin.refusal and not trial.sample.program:
            return Judgement(passed_over="the twin raises")
        tried = self._run(trial, tried=True, blamed=True)
        refusal = tried.refusal if trial.way.against_fp32 and not twin.refusal else None
        if refusal and self._refuses_by_design(trial, refusal, must_accept):
            return Judgement(result="refused")
        found = list(self._differences(trial, tried, twin))
        if found and trial.way.controlled:
            anyway = self._control(without_amp(trial))
            if not twin.refusal and any(each.kind == "raises" for each in anyway):
                return Judgement(passed_over="the mode cannot run it, even without AMP")
            found = _without(found, anyway)
        must_mix = must_accept and len(set(trial.dtypes)) > 1
        if found and trial.dtypes != trial.fp32 and not must_mix:
            # What 16-bit operands do with autocast off is not autocast's doing.
            alone = dataclasses.replace(trial, amp=None)
            if trial.way.controlled:
                found = _without(found, self._control(alone))
            else:
                found = [d for d in found if d.message not in self._twin(alone).warnings]
        return Judgement(found[0] if found else None, result=_result(tried))

    def _control(self, trial: Trial) -> list[Difference]:
        return list(self._differences(trial, self._run(trial, tried=True), self._twin(trial)))

    def skips_autocast(self, trial: Trial, found: Difference) -> bool:
        """Whether the mode refuses, or changes a dtype, just as turning autocast off does."""
        if found.kind not in ("raises", "dtype"):
            return False
        off = self._twin(dataclasses.replace(without_amp(trial), dtypes=trial.dtypes))
        if found.kind == "raises":
            return bool(off.refusal)
        without = _at(off, found.place)
        return without is not None and without.dtype == found.dtype

    def _refuses_by_design(self, trial: Trial, refusal: Refusal, must_accept: bool) -> bool:
        """Autocast promises nothing for operands that the subject refuses without it."""
        if "unsafe to autocast" in refusal.message:
            return True
        alone = dataclasses.replace(trial, amp=None)
        if not self._twin(alone).refusal:
            return False
        if not must_accept or trial.amp is None:
            return True
        # What it refuses even with 16-bit weights too, it has no kernel for.
        sample = dataclasses.replace(
            trial.sample, members=(*trial.sample.members, "net.to(dtypes[0])")
        )
        uniform = dataclasses.replace(alone, sample=sample, dtypes=(trial.amp,) * sample.floats)
        return bool(self._twin(uniform).refusal)

    def _differences(self, trial: Trial, tried: Outcome, twin: Outcome) -> Iterator[Difference]:
        if leaked := [part for part in tried.leaked if part not in twin.leaked]:
            yield Difference("state", "leaves autocast changed", message=", ".join(leaked))
        if tried.refusal and not twin.refusal:
            text = "raises in backward" if tried.refusal.in_backward else "raises"
            yield Difference(
                "raises", text, expected=tried.refusal.type, message=tried.refusal.message
            )
        if tried.refusal or twin.refusal:
            return
        if len(tried.tensors[0]) != len(twin.tensors[0]):
            yield Difference("shape", "returns another number of tensors")
            return
        for side, pairs in enumerate(map(zip, tried.tensors, twin.tensors)):
            for index, (actual, wanted) in enumerate(pairs):
                if wanted is not None and (
                    found := self._compared(trial, actual, wanted, (side, index))
                ):
                    yield found
        # A program's own lines ask for dtypes and spellings that torch warns of.
        if not (trial.sample.program or trial.way.emulated):
            for message in tried.warnings:
                if message not in twin.warnings:
                    yield Difference("warning", "warns", message=message)

    def _compared(
        self,
        trial: Trial,
        actual: torch.Tensor | None,
        wanted: torch.Tensor,
        place: tuple[int, int],
    ) -> Difference | None:
        what = ("an output", "a gradient")[place[0]]
        if actual is None:
            return Difference("lost", "a gradient is lost", place) if twins.size(wanted) else None
        if actual.dtype != wanted.dtype and actual.dtype not in (dtypes := _dtypes(trial, wanted)):
            text = f"{what} is {_name(actual.dtype)}, not {' or '.join(map(_name, dtypes))}"
            return Difference("dtype", text, place, expected=str(dtypes), dtype=actual.dtype)
        if not twins.mismatch(actual, wanted, torch.float32):
            return None
        precision = self._precision(trial, wanted, place)
        found = twins.mismatch(actual, wanted, precision, self._spreads(trial, precision, place))
        if found is None:
            return None
        words = {"shape": "has another shape", "nonfinite": "is not finite"}
        text = words.get(found.kind, f"is off by more than {_name(precision)} explains")
        return Difference(found.kind, f"{what} {text}", place, found.allowed)

    def _precision(self, trial: Trial, wanted: torch.Tensor, place: tuple[int, int]) -> torch.dtype:
        """fp32 where the twin is as exact as it is without AMP: a mode may not be any coarser."""
        used = {trial.amp, *trial.dtypes}
        if trial.sample.program and trial.sample.body != trial.sample.plain:
            used.add(torch.bfloat16)
        coarsest = next((half for half in _HALVES if half in used), torch.float32)
        if trial.way.against_fp32 or wanted.dtype != torch.float32:
            return coarsest
        exact = _at(self._twin(without_amp(trial)), place)
        is_exact = exact is not None and not twins.mismatch(wanted, exact, torch.float32)
        return torch.float32 if is_exact and set(trial.dtypes) == {torch.float32} else coarsest

    def _spreads(
        self, trial: Trial, precision: torch.dtype, place: tuple[int, int]
    ) -> Iterator[float]:
        """How far the fp32 result moves when each op rounds at random. Infinite if unknown."""
        control = without_amp(trial)
        exact = _at(self._twin(control), place)
        # Each dtype draws its own random numbers.
        if exact is None or (
            trial.way.against_fp32 and footprint(trial.sample, trial.device, trial.training).random
        ):
            yield math.inf
            return
        for seed in range(_NOISY_RUNS if precision in _HALVES else 0):
            # fp16 is the finer of the two, but overflows first.
            dtype = torch.float16 if seed == 1 and _uses_fp16(trial) else precision
            noisy = _at(self._noisy(control, dtype, seed), place)
            yield math.inf if noisy is None else twins.distance(noisy, exact)


def _without(found: list[Difference], excused: list[Difference]) -> list[Difference]:
    places = {(each.kind, each.place) for each in excused}
    return [each for each in found if (each.kind, each.place) not in places]


def _uses_fp16(trial: Trial) -> bool:
    return torch.float16 in (trial.amp, *trial.dtypes)


def _at(outcome: Outcome, place: tuple[int, int]) -> torch.Tensor | None:
    side = outcome.tensors[place[0]]
    return side[place[1]] if place[1] < len(side) else None


def _dtypes(trial: Trial, wanted: torch.Tensor) -> list[torch.dtype]:
    """Those that a tensor may have. An fp32 twin leaves autocast a choice, which is a fact."""
    allowed = [wanted.dtype]
    if trial.way.against_fp32 and wanted.is_floating_point():
        allowed += _HALVES if trial.sample.program else [trial.amp or wanted.dtype, *trial.dtypes]
    elif trial.way.against_fp32 and wanted.is_complex():
        allowed += _complex_halves()
    return list(dict.fromkeys(allowed))


def _complex_halves() -> list[torch.dtype]:
    return [getattr(torch, name) for name in ("complex32", "bcomplex32") if hasattr(torch, name)]


def _name(dtype: torch.dtype) -> str:
    return SHORT.get(dtype, str(dtype).removeprefix("torch."))


def _result(outcome: Outcome) -> str:
    if outcome.refusal:
        return "refused"
    floating = (t for t in outcome.tensors[0] if t is not None and t.is_floating_point())
    return next((_name(tensor.dtype) for tensor in floating), "")
