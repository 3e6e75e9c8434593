"""What the script does to scaled gradients: clipping, custom backward code, manual updates."""

import ast
import inspect
import itertools
import math
import textwrap
from collections import Counter
from dataclasses import replace
from typing import Any

import torch

from ampsuite.compat import watchpoints
from ampsuite.compat.tensors import measurable, nodes_behind, tensors_in
from ampsuite.diagnose import sites
from ampsuite.diagnose.doctor.observe import ledger
from ampsuite.diagnose.doctor.observe.events import Backward, Optimizer, Scale, StepAttempt
from ampsuite.diagnose.doctor.observe.ledger import Edit, Slot
from ampsuite.diagnose.doctor.observe.op_log import Lineage, Op
from ampsuite.diagnose.doctor.observe.run import Check, WatchedRun
from ampsuite.diagnose.sites import Site

_MEASUREMENTS_PER_LINE = 6
_CLOSE = 1e-4
_METADATA = ("shape", "size", "dim", "ndim", "numel", "dtype", "device", "is_", "new_")
_PASS_THROUGH = {"data", "detach", "clone", "to", "float", "view", "view_as", "reshape", "getitem"}
_CHECKS_PER_STEP = 4
_RECENT_OPS = 64


class Clipping(Check):
    """Judges an edit by its effect, which tells clipping by hand from averaging and unscaling."""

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
        if self._measured[site] >= _MEASUREMENTS_PER_LINE:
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
        if not site or self._measured[site] >= _MEASUREMENTS_PER_LINE:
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


class CustomBackward(Check):
    """An `autograd.Function` whose backward drops the loss scale.

    The scale reaches a backward only as a factor of its incoming gradient. It is lost if the code
    never reads that gradient, or clamps or normalizes it to a fixed size.
    """

    def __init__(self, run: WatchedRun) -> None:
        super().__init__(run)
        self._passes = 0
        # For each function, its recent passes: [norms, peaks], each as [incoming, outgoing].
        self._sizes: dict[type, list[list[list[float]]]] = {}

    def on_backward_begins(self, backward: Backward) -> None:
        if backward.scale is None:
            return
        self._passes += 1
        if self._passes > 8 and self._passes.bit_count() > 1:
            return
        nodes = {watchpoints.custom_function(node): node for node in nodes_behind(backward.roots)}
        for kind, node in nodes.items():
            if kind is not None and not kind.__module__.startswith("torch."):
                self.run.hook_node(node, self._measure, kind, backward)

    def _measure(self, kind: Any, backward: Backward, outgoing: Any, incoming: Any) -> None:
        into, out = (next(filter(measurable, each), None) for each in (incoming, outgoing))
        if into is not None and out is not None:
            sizes = _sizes([into.detach(), out.detach()])
            self.run.readback.read(sizes, lambda found: self._judge(kind, backward, found))

    def _judge(self, kind: Any, backward: Backward, sizes: list[list[float]]) -> None:
        scale, (_, norm) = backward.scale, sizes[0]
        if scale is None or not scale.value or scale.value == 1 or not 0 < norm < math.inf:
            return
        recent = self._sizes[kind] = [*self._sizes.get(kind, [])[-2:], sizes]
        reads_gradient, site = _read_backward(kind.backward)
        # A script that reads the scale may be multiplying by it itself.
        if not reads_gradient and not (scale.read_by_script and _allows_for(norm, scale)):
            did = "never reads its incoming gradient"
            remedy = "Multiply each gradient that this `backward` returns by the incoming gradient."
        elif (size := _pinned_size(recent)) and not _allows_for(size, scale):
            did = f"returns a gradient of size {size:.3g}, whatever comes in"
            remedy = (
                "Keep this `backward` linear in its incoming gradient: remove the clamp or the "
                "normalization. Or use bf16, without loss scaling."
            )
        else:
            return
        self.run.report(
            "loss-not-scaled",
            site if sites.is_users(site.file) else backward.site,
            f"`{kind.__name__}.backward` at {site} {did}, so the loss scale is lost there. The "
            f"gradients before it are still divided by {scale.value:g}.",
            remedy=remedy,
            step=backward.step,
        )


def _pinned_size(passes: list[list[list[float]]]) -> float | None:
    """The norm or the peak that a backward returned three times, from larger and varied inputs."""
    for measure in zip(*passes, strict=True) if len(passes) == 3 else ():
        incoming, outgoing = (sorted(each) for each in zip(*measure, strict=True))
        is_varied = 1.02 * incoming[0] < incoming[-1] < math.inf
        if is_varied and outgoing[-1] < min(1.001 * outgoing[0], incoming[0] / 10):
            return float(outgoing[-1])
    return None


def _read_backward(function: Any) -> tuple[bool, Site]:
    """From its source: whether it may use an incoming gradient's values, and its last line.

    Values cannot show this, short of running the user's code again with another scale.
    """
    try:
        lines, first = inspect.getsourcelines(function)
        definition = ast.parse(textwrap.dedent("".join(lines))).body[0]
    except (OSError, TypeError, SyntaxError):
        return True, sites.of_function(function) or sites.UNKNOWN
    site = Site(inspect.unwrap(function).__code__.co_filename, first + len(lines) - 1)
    if not isinstance(definition, ast.FunctionDef) or not definition.args.args:
        return True, site
    given = definition.args
    names = {each.arg for each in (*given.args[1:], given.vararg) if each}
    uses: set[ast.Name] = set()
    only_described: set[ast.AST] = set()  # as in `grad.shape` and `torch.ones_like(grad)`
    for node in ast.walk(definition):
        if isinstance(node, ast.Attribute) and node.attr.startswith(_METADATA):
            only_described.add(node.value)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("_like"):
            only_described.update(node.args[:1])
        elif isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Del):
            uses.add(node)
    return any(each.id in names and each not in only_described for each in uses), site


class ManualUpdates(Check):
    """Scaled gradients that the script subtracts from its weights itself."""

    OPS = frozenset({"add", "sub", "grad", "div", "mul"})

    _scale: Scale | None = None  # of the last backward pass
    _unscaled = False  # whether the optimizers' gradients are; no scaler unscales any others
    _returned = False
    _touched = False
    _checks = 0
    _divided = False

    def on_backward_ends(self, backward: Backward, error: BaseException | None) -> None:
        self._divided = self._unscaled = False
        self._scale, self._returned = backward.scale, backward.returns_gradients
        self._checks, self._touched = 0, backward.returns_gradients

    def on_step_begins(self, step: StepAttempt) -> None:
        self.on_unscale_begins(step.optimizer)

    def on_unscale_begins(self, optimizer: Optimizer) -> None:
        self._unscaled, self._touched = True, False

    def on_op(self, op: Op) -> None:
        scale = self._scale
        if scale is None or not scale.value:
            return
        self._touched |= op.name == "grad"
        if op.name in ("div", "mul") and self._touched and len(op.args) > 1:
            constant = self._number(op.args[1]) or 1.0
            divisor = constant if op.name == "div" else 1 / constant
            self._divided |= divisor >= scale.value * 0.99 and self._is_on_gradient(op)
        if op.name not in ("add", "sub") or not self._touched or self._checks >= _CHECKS_PER_STEP:
            return
        weights, change = (next(tensors_in(each), None) for each in (*op.args, None, None)[:2])
        if weights is None or change is None or weights.shape != change.shape or op.forward:
            return
        sign = (-1 if op.name == "sub" else 1) * op.kwargs.get("alpha", 1)
        if op.name == "add" and sign > 0 and not (op.in_place or weights.requires_grad):
            return
        self._checks += 1
        lineage = Lineage(list(self.run.op_log.ops)[-_RECENT_OPS:])
        factor = self._factor(lineage, change, op, depth=6)
        if factor is None or self._factor(lineage, weights, op, depth=3) is not None:
            return
        rate = -float(sign) * factor
        # A script that divides by the scale leaves an ordinary learning rate here.
        if rate * scale.value > (10 if scale.read_by_script else 1):
            self.run.report(
                "scaler-bypassed",
                op.site,
                f"This update applies gradients that are still multiplied by {scale.value:g}, so "
                f"a learning rate of {rate:.3g} acts as {rate * scale.value:.3g}.",
                remedy="Leave this update to the optimizer. Or divide the gradient by the loss "
                "scale here, and skip the update if it is not finite.",
            )

    def _is_on_gradient(self, op: Op) -> bool:
        """As in `p.grad /= scale` and `p.grad = p.grad / scale`, but not in `loss / scale`."""
        recent = itertools.islice(reversed(self.run.op_log.ops), _RECENT_OPS)
        return op.in_place or any(
            each.name in ("grad", "data") and each.output is op.args[0] for each in recent
        )

    def _factor(self, lineage: Lineage, tensor: torch.Tensor, user: Op, depth: int) -> float | None:
        """By how much the tensor multiplies a scaled gradient; None if it is not one."""
        returned = self.run.op_log.returned.get(id(tensor))
        op = lineage.maker(tensor, user)
        if op is None or depth == 0:
            return 1.0 if returned and returned[1].scale and not self._unscaled else None
        if op.name == "grad":
            slot = self.run.ledger.slots.get(id(op.args[0]))
            # With no optimizer there is no ledger, and an earlier pass may have unscaled them.
            edited = (self._unscaled or slot.history.edit) if slot else self._divided
            return None if edited or self._returned else 1.0
        operands = list(tensors_in(op.args))
        factors = [self._factor(lineage, each, op, depth - 1) for each in operands]
        index = next((i for i, factor in enumerate(factors) if factor is not None), None)
        if index is None:
            return None
        factor = factors[index] or 0.0
        if op.name in _PASS_THROUGH or op.name == "add":
            return factor * (op.kwargs.get("alpha", 1) if index else 1)
        if op.name == "neg":
            return -factor
        others = [each for each in op.args if each is not operands[index]]
        constant = self._number(others[0]) if len(others) == 1 else None
        if constant and op.name == "mul":
            return factor * constant
        return factor / constant if constant and op.name == "div" and index == 0 else None

    def _number(self, value: object) -> float | None:
        if isinstance(value, torch.Tensor):
            is_real_scalar = value.numel() == 1 and not value.is_complex()
            readable = is_real_scalar and self.run.readback.is_free(value)
            return float(value.detach()) if readable else None
        return float(value) if isinstance(value, (int, float)) else None
