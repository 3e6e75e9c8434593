"""Judges what a checkpoint holds: its numbers, its optimizers and its loss scalers.

A finding is something that the doctor would report of the resumed run. What the file alone cannot
settle is a note.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ampsuite.causes import CAUSES
from ampsuite.causes.numbers import FP16_MAX, has_collapsed
from ampsuite.compat import saved_names
from ampsuite.diagnose.checkpoints.tensors import Stats, Tensor
from ampsuite.diagnose.checkpoints.unpickling import Entry, Node, is_optimizer

Tensors = Sequence[tuple[Entry, Stats]]


@dataclass(frozen=True)
class Finding:
    cause: str
    message: str
    where: list[str]  # the entries at fault, each with its evidence
    fix: str = ""  # the cause's own, unless given
    scenario: str = ""  # for `ampsuite repro`; the cause's case, unless given

    def __post_init__(self) -> None:
        object.__setattr__(self, "fix", self.fix or CAUSES[self.cause].fix)
        object.__setattr__(self, "scenario", self.scenario or CAUSES[self.cause].case)


@dataclass
class Inspection:
    layout: str = "plain"
    files: list[str] = field(default_factory=list)
    tensors: int = 0
    values: int = 0  # floating-point values that were checked
    optimizers: int = 0
    scales: list[float] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)  # root cause first
    notes: list[str] = field(default_factory=list)  # what the file alone cannot settle
    unreadable: list[str] = field(default_factory=list)


# NaN and inf that will hurt, as against those that a healthy checkpoint holds on purpose.


_STATISTICS = re.compile(r"(running|moving)_(mean|var|variance|std)")
_PARAMETER = re.compile(r"(weight|bias)(_\w+)?|in_proj_(weight|bias)")
_MASK_WORDS = {"mask", "masked", "masks", "causal", "alibi", "inf", "logits", "transitions"}
# Observers and metrics start their extremes at inf.
_EXTREME_WORDS = {"min", "max", "minimum", "maximum", "best"}
_BOOKKEEPING_WORDS = {
    *("loss", "losses", "best", "metric", "metrics", "score", "scores", "history", "acc"),
    *("accuracy", "callbacks", "loops", "scheduler", "schedulers", "hparams", "hyper", "args"),
    *("config", "scaler"),
}
_GRADIENT_KEYS = {"grad", "grads", "gradients"}  # scaled ones overflow in any healthy run


def check_numbers(tensors: Tensors, inspection: Inspection) -> None:
    found: dict[str, list[str]] = defaultdict(list)
    for entry, stats in tensors:
        if not stats.nonfinite:
            continue
        role = _role(entry, stats)
        if role != "bookkeeping" or stats.nan:  # every "best score so far" starts at inf
            found[role].append(f"{entry.path or 'the tensor'}: {stats}")
    if found["weights"]:  # the state and the statistics then follow from them
        found["optimizer"] += found.pop("fused momentum", [])
    for role, cause, what, fix in (
        ("weights", "nonfinite-weights", "the model's weights or buffers", ""),
        (
            "statistics",
            "norm-stats-poisoned",
            "running statistics, so `eval()` will give NaN",
            "Go back to an earlier checkpoint, or call `reset_running_stats()` on these layers "
            "and estimate them again. Then remove the overflow in the forward pass.",
        ),
        (
            "fused momentum",
            "fused-momentum-uninitialised",
            "fused SGD's momentum while the weights are finite, as after a skipped first step",
            "",
        ),
        (
            "optimizer",
            "nonfinite-weights",
            "the optimizer's state, so its next step will ruin or freeze those weights",
            "Go back to an earlier checkpoint, or resume from finite weights with a new optimizer.",
        ),
    ):
        if where := found[role]:
            inspection.findings.append(Finding(cause, f"NaN or inf in {what}.", where, fix))
    for role in ("masks or initial extremes", "bookkeeping"):
        if where := found[role]:
            more = f", and {len(where) - 1} more" if len(where) > 1 else ""
            inspection.notes.append(f"Not finite, but taken for {role}: {where[0]}{more}.")


def _role(entry: Entry, stats: Stats) -> str:
    """What a tensor is for, guessed from where it lies, since a state dict does not say."""
    key = entry.key.partition("#")[0]
    outer = list(entry.ancestors())[1:]
    for inside, holder in zip([entry, *outer], outer, strict=False):
        if is_optimizer(holder.value) and inside.key == "state":
            momentum = key == "momentum_buffer" and _is_fused_sgd(holder.value)
            return "fused momentum" if momentum else "optimizer"
    name = key.rpartition(".")[2]
    if _STATISTICS.fullmatch(name):
        return "statistics"
    if entry.value.trainable:
        return "weights"
    if not stats.nan and _is_deliberate(name, len(entry.value.shape), stats):
        return "masks or initial extremes"
    keys = [each.key for each in entry.ancestors() if "." not in each.key]
    if _GRADIENT_KEYS.intersection(keys) or _is_bookkeeping(entry, name):
        return "bookkeeping"
    return "weights"


def _is_deliberate(name: str, dimensions: int, stats: Stats) -> bool:
    """Whether the infinities are a mask, or the starting value of a minimum or maximum."""
    words = _words(name)
    if words & _EXTREME_WORDS:
        return not stats.largest
    if stats.plus_inf:
        return "inf" in words
    if words & _MASK_WORDS:
        return True
    if _PARAMETER.fullmatch(name) and ("weight" in words or dimensions < 2):
        return False
    # An overflow gives both signs and soon NaN. A mask is -inf over zeros, or over a large part.
    return not stats.largest or stats.minus_inf >= max(2, stats.values / 5)


def _is_bookkeeping(entry: Entry, name: str) -> bool:
    if _PARAMETER.fullmatch(name):
        return False
    for each in entry.ancestors():
        words = _words(name if each is entry else each.key)
        # "best_model" and "best_state_dict" hold weights.
        if words & {"model", "state", "weights", "ema"}:
            return False
        if words & _BOOKKEEPING_WORDS:
            return True
    return False


def _words(name: str) -> set[str]:
    return set(re.findall("[a-z]+", name.lower()))


# Fused optimizers.


def _is_fused_sgd(optimizer: Node) -> bool:
    return any(group.get("fused") and group.get("momentum") for group in _groups(optimizer))


def check_fused(optimizers: Sequence[Entry], resumes_fused: bool, inspection: Inspection) -> None:
    """Looks for `fused` flags that a fused optimizer would trip over.

    Loading a state dict overwrites each group's flags, but not the optimizer's claim to unscale for
    itself, which only its constructor sets.
    """
    unfused = []
    for entry in optimizers:
        groups = _groups(entry.value)
        fused = [bool(group.get("fused")) for group in groups]
        defaults = entry.value.get("defaults")  # only a pickled optimizer has them
        built_fused = isinstance(defaults, Node) and defaults.get("fused")
        if any(group.get("fused") and group.get("foreach") for group in groups):
            message = "A group has both `fused` and `foreach` set."
        elif all(fused):
            continue
        elif any(fused):
            message = "Only some groups are fused, so a fused optimizer fails in `scaler.step()`."
        elif built_fused or resumes_fused:
            message = "No group is fused, so a fused optimizer will fail in `scaler.step()`."
        else:
            unfused += [entry.path or "the optimizer"] if "fused" in groups[0] else []
            continue
        where = [
            f"{entry.path}/param_groups/{number}: ".lstrip("/")
            + f"fused={group.get('fused')}, foreach={group.get('foreach')}"
            for number, group in enumerate(groups)
        ]
        inspection.findings.append(Finding("fused-flag-mismatch", message, where))
    if unfused:
        inspection.notes.append(
            f"Saved unfused: {', '.join(unfused)}. If you will resume with `fused=True`, set each "
            "group's `fused` again after loading (--fused checks this)."
        )


def _groups(optimizer: Node) -> list[Node]:
    groups = optimizer["param_groups"]
    return [g for g in groups.values() if isinstance(g, Node)] if isinstance(groups, Node) else []


# Weights that are trained in 16 bits, with updates too small to change them.

_TORCH_STATE = {"step", "exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer"}
_Kind = tuple[str, tuple[int, ...]]  # a tensor's dtype and shape


def check_updates(optimizers: Sequence[Entry], tensors: Tensors, inspection: Inspection) -> None:
    """Predicts what the doctor measures: half of the weights, or a whole tensor, never moves."""
    weights = [
        (entry, stats)
        for entry, stats in tensors
        if stats.smallest_steps and not stats.nonfinite and _is_model_weight(entry)
    ]
    updates = _largest_updates(optimizers, {entry.value: stats for entry, stats in tensors})
    by_kind: dict[_Kind, list[tuple[int, int, Entry]]] = defaultdict(list)
    for entry, stats in weights:
        if sizes := updates.get(kind := (entry.value.dtype, entry.value.shape)):
            steps = stats.smallest_steps
            stuck = sum(count for step, count in steps.items() if step > max(sizes))
            by_kind[kind].append((stuck, sum(steps.values()), entry))
    # A state dict does not say which tensor a state belongs to. Where more tensors have its shape
    # than are trained, those that would move most are taken to be the trained ones.
    trained = [
        each
        for kind, found in by_kind.items()
        for each in sorted(found, key=lambda each: each[0])[: len(updates[kind])]
    ]
    share = sum(stuck for stuck, _, _ in trained) / max(sum(size for _, size, _ in trained), 1)
    frozen = [entry for stuck, size, entry in trained if size >= 4 and stuck >= 0.97 * size]
    if frozen or share >= 0.5:
        shown = frozen or [entry for stuck, size, entry in trained if 2 * stuck >= size]
        inspection.findings.append(_rounded_updates(shown, share, updates))
    elif weights and optimizers and not trained and not _has_fp32_state(tensors):
        inspection.notes.append(
            "The weights are 16-bit. Unless the optimizer keeps an fp32 copy, compensates or "
            "rounds stochastically, small updates round away. `ampsuite doctor` measures that."
        )


def _rounded_updates(
    stuck: Sequence[Entry], share: float, updates: Mapping[_Kind, list[float]]
) -> Finding:
    is_fp16 = stuck[0].value.dtype == "float16"
    cause = CAUSES["fp16-params"] if is_fp16 else CAUSES["precision-loss"].as_in("updates")
    message = (
        f"The weights are trained in {'fp16' if is_fp16 else 'bf16'}, and the optimizer's updates "
        f"round away in {share:.0%} of those sampled."
    )
    where = [
        f"{entry.path}: updates of at most {max(updates[entry.value.dtype, entry.value.shape]):.2g}"
        for entry in stuck
    ]
    return Finding(cause.id, message, where, cause.fix, cause.scenario)


def _largest_updates(
    optimizers: Sequence[Entry], stats: Mapping[Tensor, Stats]
) -> dict[_Kind, list[float]]:
    """About how far each parameter can move in a step, for torch's own Adam and momentum SGD.

    These keep their state in the parameter's dtype. Other optimizers may make up for rounding.
    """
    updates = defaultdict(list)
    for group, state in _states(optimizers):
        moment = state.get("exp_avg") or state.get("momentum_buffer")
        # The peak of a schedule, since a checkpoint may be from its warm-up or its very end.
        rate = max(_scalar(group.get(key), stats) for key in ("lr", "initial_lr", "max_lr"))
        if (
            "foreach" in group
            and set(state) <= _TORCH_STATE
            and isinstance(moment, Tensor)
            and rate
        ):
            size = rate if "exp_avg" in state else rate * stats[moment].largest
            updates[moment.dtype, moment.shape].append(size)
    return updates


def _scalar(value: Any, stats: Mapping[Tensor, Stats]) -> float:
    """A setting that is not negative, which an optimizer may hold as a number or as a tensor."""
    return stats[value].largest if isinstance(value, Tensor) else _number(value) or 0.0


def _states(optimizers: Sequence[Entry]) -> Iterator[tuple[Node, Node]]:
    """Each parameter's group and state."""
    for optimizer in (entry.value for entry in optimizers):
        for group in _groups(optimizer):
            names, states = group.get("params"), optimizer["state"]
            if isinstance(names, Node) and isinstance(states, Node):
                found = (states.get(str(name)) for name in names.values())
                yield from ((group, state) for state in found if isinstance(state, Node))


def _is_model_weight(entry: Entry) -> bool:
    is_statistic = _STATISTICS.fullmatch(entry.key.rpartition(".")[2])
    return not (entry.is_in_optimizer or is_statistic or "ema" in _words(entry.path))


def _has_fp32_state(tensors: Tensors) -> bool:
    """Moments in fp32 beside 16-bit weights belong to fp32 master weights."""
    return any(
        e.value.dtype == "float32" and e.value.shape and e.is_in_optimizer for e, _ in tensors
    )


# Loss scalers that have collapsed, were disabled, or were never saved.


_INITIAL_SCALE = 65536
# Lightning files the scaler under its precision plugin's class.
_SCALER_KEY = re.compile(r"scaler|MixedPrecision|amp_scaling|^amp(_state(_dict)?)?$", re.IGNORECASE)


@dataclass(frozen=True)
class SavedScaler:
    path: str
    scale: float | None  # None: it was disabled
    last_step_skipped: bool = False


def as_scaler(entry: Entry) -> SavedScaler | None:
    """The entry as a scaler of torch, DeepSpeed, apex or fairseq, if it is one."""
    node, path = entry.value, entry.path or "the scaler"
    if not isinstance(node, Node):
        return None
    if not node:
        return SavedScaler(path, None) if _SCALER_KEY.search(entry.key) else None
    if "GradScaler" in node.kind and node.get(saved_names.SCALER_ENABLED) is False:
        return SavedScaler(path, None)
    keys = [saved_names.SCALER_SCALE, "cur_scale"]  # the second is DeepSpeed's
    if "growth_factor" in node or _SCALER_KEY.search(entry.key):
        keys.append("scale")
    if "param_groups" in node or _SCALER_KEY.search(entry.key):
        keys.append("loss_scale")  # apex's and fairseq's
    scales = [scale for key in keys if (scale := _number(node.get(key))) is not None]
    if not scales:
        return None
    skipped = any(node.get(key) == 0 for key in saved_names.SCALER_CLEAN_STEPS)
    return SavedScaler(path, scales[0], skipped)


def check_scalers(
    scalers: Sequence[SavedScaler], precision: tuple[str, str] | None, inspection: Inspection
) -> None:
    """`precision` is the run's, with how that is known."""
    name, reason = precision or ("", "")
    for scaler in scalers:
        if scaler.scale is not None:
            inspection.scales.append(scaler.scale)
            _check_scale(scaler, scaler.scale, inspection)
        elif name in ("bf16", "fp32"):
            inspection.notes.append(f"{scaler.path} was disabled, as suits {name} ({reason}).")
        else:
            message = "The scaler was disabled, and an enabled one will refuse its state."
            where = [f"{scaler.path}: no scale"]
            inspection.findings.append(Finding("empty-scaler-state", message, where))


def check_missing_scaler(
    optimizers: Sequence[Entry],
    tensors: Tensors,
    precision: tuple[str, str] | None,
    inspection: Inspection,
) -> None:
    """A new scaler does harm only if the gradients overflow at its initial scale."""
    name, reason = precision or ("", "")
    if name in ("bf16", "fp32"):
        return
    gradient = _largest_gradient(optimizers, {entry.value: stats for entry, stats in tensors})
    if name and gradient * _INITIAL_SCALE > FP16_MAX:
        message = (
            "This fp16 run saved its optimizer and not its scaler. Its gradients overflow at a new "
            f"scaler's default scale of {_INITIAL_SCALE}, so a resumed run will skip steps."
        )
        where = [reason, f"Adam's second moment shows gradients of up to {gradient:.3g}"]
        inspection.findings.append(Finding("scaler-state-lost", message, where))
    elif name:
        inspection.notes.append(
            f"This fp16 run ({reason}) did not save its scaler, so it will resume at the initial "
            "scale. At worst it skips a few steps while the scale settles again."
        )
    else:
        inspection.notes.append(
            "The scaler's state is missing. That is right for fp32 and bf16, but an fp16 run "
            "would resume at the initial scale (--precision fp16 checks whether that overflows)."
        )


def _largest_gradient(optimizers: Sequence[Entry], stats: Mapping[Tensor, Stats]) -> float:
    """The largest recent gradient that Adam saw, as a root mean square, after any clipping."""
    largest = 0.0
    for group, state in _states(optimizers):
        moment, betas = state.get("exp_avg_sq"), group.get("betas")
        # Autocast computes the gradients of matrices in fp16, and those of norm layers in fp32.
        if isinstance(moment, Tensor) and len(moment.shape) > 1 and isinstance(betas, Node):
            beta, step = _scalar(betas.get("1"), stats), _scalar(state.get("step"), stats)
            bias_correction = 1 - beta**step if 0 < beta < 1 and step >= 1 else 1
            largest = max(largest, stats[moment].largest / bias_correction)
    return math.sqrt(largest)


def _check_scale(scaler: SavedScaler, scale: float, inspection: Inspection) -> None:
    if not math.isfinite(scale):
        message = "The loss scale is not finite, so every step will be skipped."
    elif scale <= 0:
        message = "The loss scale has collapsed to 0, so the next finite step ruins the weights."
    elif has_collapsed(scale, is_falling=scaler.last_step_skipped):
        halvings = round(16 - math.log2(scale))
        message = f"The loss scale has collapsed, {halvings} halvings below the usual 65536."
    else:
        return
    where = [f"{scaler.path}: scale {scale:.3g}"]
    inspection.findings.append(Finding("scale-collapse", message, where))


def _number(value: Any) -> float | None:
    if isinstance(value, Tensor):
        return value.item()
    if type(value) is float or (type(value) is int and abs(value) < 2**1023):
        return float(value)
    return None


# What a checkpoint's saved arguments say about its run.


_SWITCHES = {"fp16": "fp16", "use_fp16": "fp16", "bf16": "bf16", "use_bf16": "bf16"}
_CHOICES = {"precision", "mixed_precision", "dtype", "amp_dtype", "autocast_dtype"}
_SPELLINGS = {
    **dict.fromkeys(("16", "16-mixed", "fp16", "amp_fp16", "float16", "torch.float16"), "fp16"),
    **dict.fromkeys(("bf16", "bf16-mixed", "amp_bf16", "bfloat16", "torch.bfloat16"), "bf16"),
}


def stated_precision(entries: Sequence[Entry]) -> tuple[str, str] | None:
    """The run's 16-bit precision and the setting that gives it, unless settings disagree."""
    stated: dict[str, str] = {}
    for entry, key, value in _settings(entries):
        precision = _SWITCHES.get(key) if value is True else None
        if key in _CHOICES:
            precision = _SPELLINGS.get(str(value).lower())
        if precision:
            stated.setdefault(precision, f"{entry.path}/{key} is {value}".lstrip("/"))
    return stated.popitem() if len(stated) == 1 else None


def asks_for_fused(entries: Sequence[Entry]) -> bool:
    return any(
        (key == "fused" and value is True) or (key == "optim" and value == "adamw_torch_fused")
        for entry, key, value in _settings(entries)
        if "params" not in entry.value  # a group's own flag is not a request
    )


def _settings(entries: Sequence[Entry]) -> Iterator[tuple[Entry, str, Any]]:
    for entry in entries:
        if not isinstance(entry.value, Node):
            continue
        for key, value in entry.value.items():
            if isinstance(value, Node) and value.kind and list(value) == ["0"]:  # an enum's member
                value = value["0"]
            if isinstance(value, str | int):
                yield entry, key, value
