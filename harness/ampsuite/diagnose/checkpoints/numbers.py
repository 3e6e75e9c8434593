"""Tells NaN and inf that will hurt from the ones that a healthy checkpoint holds on purpose."""

import re
from collections import defaultdict
from collections.abc import Sequence

from ampsuite.diagnose.checkpoints.model import Finding, Inspection
from ampsuite.diagnose.checkpoints.optimizers import is_fused_sgd, is_optimizer
from ampsuite.diagnose.checkpoints.tensors import Census
from ampsuite.diagnose.checkpoints.tree import Entry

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


def check_numbers(nonfinite: Sequence[tuple[Entry, Census]], inspection: Inspection) -> None:
    found: dict[str, list[str]] = defaultdict(list)
    for entry, census in nonfinite:
        role = _role(entry, census)
        if role != "bookkeeping" or census.nan:  # every "best score so far" starts at inf
            found[role].append(f"{entry.path or 'the tensor'}: {census}")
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


def _role(entry: Entry, census: Census) -> str:
    key = entry.key.partition("#")[0]
    outer = list(entry.ancestors())[1:]
    for inside, holder in zip([entry, *outer], outer, strict=False):
        if is_optimizer(holder.value) and inside.key == "state":
            momentum = key == "momentum_buffer" and is_fused_sgd(holder.value)
            return "fused momentum" if momentum else "optimizer"
    name = key.rpartition(".")[2]
    if _STATISTICS.fullmatch(name):
        return "statistics"
    if entry.value.trainable:
        return "weights"
    if not census.nan and _is_deliberate(name, len(entry.value.shape), census):
        return "masks or initial extremes"
    keys = [each.key for each in entry.ancestors() if "." not in each.key]
    if _GRADIENT_KEYS.intersection(keys) or _is_bookkeeping(entry, name):
        return "bookkeeping"
    return "weights"


def _is_deliberate(name: str, dimensions: int, census: Census) -> bool:
    words = _words(name)
    if words & _EXTREME_WORDS:
        return not census.any_ordinary
    if census.plus_inf:
        return "inf" in words
    if words & _MASK_WORDS:
        return True
    if _PARAMETER.fullmatch(name) and ("weight" in words or dimensions < 2):
        return False
    # An overflow gives both signs and soon NaN. A mask is -inf over zeros, or over a large part.
    return not census.any_ordinary or census.minus_inf >= max(2, census.values / 5)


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
