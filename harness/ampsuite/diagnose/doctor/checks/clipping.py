"""What the script does to gradients while they are still scaled."""

import math
from collections import Counter
from dataclasses import replace
from typing import Any

import torch

from ampsuite.compat import watchpoints
from ampsuite.compat.tensors import measurable
from ampsuite.diagnose import sites
from ampsuite.diagnose.doctor.observe import ledger
from ampsuite.diagnose.doctor.observe.events import Optimizer, Scale
from ampsuite.diagnose.doctor.observe.ledger import Edit, Slot
from ampsuite.diagnose.doctor.observe.run import Check, WatchedRun
from ampsuite.diagnose.sites import Site

_MEASUREMENTS_A_LINE = 6
_CLOSE = 1e-4


class Clipping(Check):
    """Judges an edit by its effect, so clipping by hand is told from averaging and unscaling."""

    def __init__(self, run: WatchedRun) -> None:
        super().__init__(run)
        self._open: tuple[Edit, list[Slot]] | None = None
        self._settled: dict[Site, Edit] = {}
        self._measured: Counter[Site] = Counter()
        self._limits: dict[Site, list[float]] = {}

    def on_norm_clipped(self, slots: list[Slot], norm: Any, limit: float, site: Site) -> None:
        scale, step = slots[0].history.scale, self.run.step
        earlier = slots[0].history.edit
        ledger.rewrite(slots, lambda old: replace(old, edit=old.edit or Edit(site, "other")))

        def judge(total: float) -> None:
            maybe_unscaled = earlier is not None and earlier.kind != "other"
            if math.isfinite(total) and total > limit > 0 and not maybe_unscaled:
                self._report(site, limit, total, scale, step)

        if measurable(norm):
            self.run.readback.read(norm, judge)

    def on_edit_begins(self, site: Site) -> None:
        if self._open is not None:
            return
        slots = [slot for slot in self.run.ledger.slots.values() if slot.history.scaled]
        slots = [slot for slot in slots if measurable(slot.param.grad)]
        if not slots:
            return
        if self._measured[site] >= _MEASUREMENTS_A_LINE:
            edit = self._settled[site]
            self._open = (edit, [])
        else:
            edit = Edit(site)
            self._open = (edit, slots)
            self.run.readback.read(watchpoints.norms(_grads(slots)), edit.before.extend)
        ledger.rewrite(slots, lambda old: replace(old, edit=edit))

    def on_edits_end(self) -> None:
        if self._open is None:
            return
        (edit, slots), self._open = self._open, None
        scale = next((slot.history.scale for slot in slots if slot.history.scale), None)
        if scale is not None and all(measurable(slot.param.grad) for slot in slots):
            step = self.run.step
            self.run.readback.read(
                _sizes(_grads(slots)),
                lambda sizes: self._judge(edit, sizes[0], sizes[1], scale, step),
            )

    def _judge(
        self, edit: Edit, norms: list[float], peaks: list[float], scale: Scale, step: int
    ) -> None:
        site, factor = edit.site, scale.value
        touched = [(a, b) for a, b in zip(edit.before, norms, strict=False) if a != b]
        before, after = math.hypot(*(a for a, _ in touched)), math.hypot(*(b for _, b in touched))
        if site is None or not factor or not math.isfinite(before + after):
            return
        self._measured[site] += 1
        self._settled[site] = edit
        edit.kind = "other"
        if not 0 < after < before:
            return
        divisor = before / after
        also_averaged = scale.read_by_script and _is_whole(divisor / factor, _CLOSE)
        if factor != 1 and (also_averaged or math.isclose(divisor, factor, rel_tol=_CLOSE)):
            edit.kind = "unscale"
            edit.evidence = f"This line divides the gradients by the scale, {factor:g}."
            return
        changed = [peak for peak, a, b in zip(peaks, edit.before, norms, strict=False) if a != b]
        candidates = [after, math.hypot(*norms), max(b for _, b in touched), max(changed)]
        if limit := self._limit_among(site, candidates, divisor):
            self._report(site, limit, before, scale, step)
        elif scale.read_by_script and divisor > factor:  # unscaled and clipped in one go
            edit.kind = "unknown"

    def _limit_among(self, site: Site, candidates: list[float], divisor: float) -> float | None:
        """Clipping pins some measure of size to one number, whatever went in."""
        earlier, self._limits[site] = self._limits.get(site, []), [*candidates, divisor]
        if earlier and math.isclose(earlier[-1], divisor, rel_tol=_CLOSE):
            return None  # the same factor each time: an average
        for index, value in enumerate(candidates):
            repeats = bool(earlier) and math.isclose(value, earlier[index], rel_tol=1e-5)
            is_round = _digits(value) <= 2 and divisor > 10 and not _is_whole(divisor, 1e-6)
            if repeats or is_round:
                return value
        return None

    def on_unscale_begins(self, optimizer: Optimizer) -> None:
        """A hook that clamps gradients does so during backward, while they are scaled."""
        if optimizer.steps > (40 if self._measured else 1):
            return
        slots = [s for s in optimizer.slots if s.history.scaled and measurable(s.param.grad)]
        hooked = [slot for slot in slots if watchpoints.gradient_hooks(slot.param)]
        site = hooked and sites.of_function(watchpoints.gradient_hooks(hooked[0].param)[0])
        if not site or self._measured[site] >= _MEASUREMENTS_A_LINE:
            return
        self._measured[site] += 1
        scale, step = hooked[0].history.scale, self.run.step

        def judge(sizes: list[list[float]]) -> None:
            for each in sizes:
                top = max(each)
                pinned = sum(math.isclose(size, top, rel_tol=1e-5) for size in each)
                if pinned > 1 and 0 < top < math.inf and _digits(top) <= 2:
                    self._report(site, top, None, scale, step)

        self.run.readback.read(_sizes(_grads(hooked)), judge)

    def _report(
        self, site: Site, limit: float, norm: float | None, scale: Scale | None, step: int
    ) -> None:
        if scale is None or not scale.value or scale.value <= 1 or _allows_for(limit, scale):
            return
        true_norm = f" Their true norm was {norm / scale.value:.3g}." if norm else ""
        self.run.report(
            "clip-before-unscale",
            site,
            f"The gradients were still multiplied by {scale.value:g}, so your limit of "
            f"{limit:.4g} acted as {limit / scale.value:.2g}.{true_norm}",
            step=step,
        )


def _allows_for(limit: float, scale: Scale) -> bool:
    """Whether the script multiplied its limit by the scale: the one it meant is the rounder."""
    assert scale.value
    meant = limit / scale.value
    if (
        scale.read_by_script
        and _digits(meant) != _digits(limit)
        and min(map(_digits, (meant, limit))) <= 3
    ):
        return _digits(meant) < _digits(limit)
    return meant >= (1e-3 if scale.read_by_script else 0.05) and not (
        _digits(limit) < min(3, _digits(meant))
    )


def _digits(value: float) -> int:
    """How many significant digits it takes to write the value, up to fp32's rounding."""
    close = (n for n in range(1, 6) if math.isclose(float(f"{value:.{n}g}"), value, rel_tol=1e-5))
    return next(close, 6)


def _is_whole(value: float, tolerance: float) -> bool:
    return round(value) >= 1 and math.isclose(value, round(value), rel_tol=tolerance)


def _grads(slots: list[Slot]) -> list[torch.Tensor]:
    return [grad.detach() for slot in slots if (grad := slot.param.grad) is not None]


def _sizes(grads: list[torch.Tensor]) -> torch.Tensor:
    """A row of norms, and a row of largest magnitudes."""
    norms = watchpoints.norms(grads)
    peaks = [grad.abs().max().to(norms.device, torch.float32) for grad in grads]
    return torch.stack([norms, torch.stack(peaks)])
