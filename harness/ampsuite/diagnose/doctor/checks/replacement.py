"""Finds parameters that took the place of an optimizer's, and the line that made them."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ampsuite.compat.tensors import leaves_behind
from ampsuite.diagnose import sites
from ampsuite.diagnose.doctor.observe.events import Backward, Optimizer
from ampsuite.diagnose.doctor.observe.run import WatchedRun
from ampsuite.diagnose.sites import Site


class Replacement(NamedTuple):
    site: Site | None
    evidence: str


def find_replacement(
    run: WatchedRun, optimizer: Optimizer, passes: list[Backward]
) -> Replacement | None:
    """It takes both: held parameters that no model uses, and trained ones that nobody holds."""
    models = [{id(param) for param in model.parameters()} for model in run.models()]
    in_use = set().union(*models)
    held = [slot for slot in optimizer.slots if slot.param.requires_grad]
    orphans = [s.param for s in held if not s.history.fresh and id(s.param) not in in_use]
    if not orphans:
        return None
    reached = leaves_behind(root for each in passes for root in each.roots)
    strays = [
        leaf
        for leaf in {id(leaf): leaf for leaf in reached}.values()
        if isinstance(leaf, torch.nn.Parameter) and id(leaf) not in run.ledger.slots
    ]
    if len(orphans) < len(held):
        mine = {id(slot.param) for slot in held}
        siblings = set().union(*(model for model in models if model & mine))
        strays = [stray for stray in strays if _birth(run, stray) >= _birth(run, orphans[0])]
        beside = [stray for stray in strays if id(stray) in siblings]
        later = [stray for stray in strays if _birth(run, stray) > optimizer.serial]
        strays = beside or (later if not _shapes(orphans) - _shapes(later) else [])
    if not strays:
        return None
    stray = min(strays, key=lambda each: (_birth(run, each) < optimizer.serial, _birth(run, each)))
    orphan = min(orphans, key=lambda each: _birth(run, each))
    built = f", built at {optimizer.made_at}," if optimizer.made_at else ""
    return Replacement(
        _line_that_replaced(run, optimizer, orphan, stray),
        f"{len(orphans)} of the {len(held)} tensors that {optimizer.name}{built} holds are in no "
        f"model that runs. The gradients go to {len(strays)} others that no optimizer holds, such "
        f"as {run.name_of(stray)}.",
    )


def _shapes(tensors: Sequence[torch.Tensor]) -> Counter[tuple[int, ...]]:
    return Counter(tuple(tensor.shape) for tensor in tensors)


def _birth(run: WatchedRun, param: torch.Tensor) -> int:
    known = run.provenance.get(id(param))
    return known.serial if known else 0


def _line_that_replaced(
    run: WatchedRun, optimizer: Optimizer, old: torch.Tensor, new: torch.Tensor
) -> Site | None:
    # The optimizer was given the wrong model, or one that was yet to be sharded.
    if _birth(run, new) < optimizer.serial or run.seen.policy:
        return optimizer.made_at
    before = run.provenance[id(old)].born if id(old) in run.provenance else ()
    after = run.provenance[id(new)].born
    if before == after:  # a loop: the line that is still running, not the helper that it calls
        running = {(site.file, site.function) for site in sites.stack()}
        return next((site for site in after if (site.file, site.function) in running), after[0])
    # Both models come out of the same constructors and helpers, so the fault lies outside those:
    # where the two call stacks part, or further in for as long as the code is new.
    shared = 0
    while shared < min(len(before), len(after) - 1) and before[~shared] == after[~shared]:
        shared += 1
    builders = {(site.file, site.function) for site in before[: max(len(before) - shared - 1, 0)]}
    inward = list(reversed(after))
    site = inward[shared]
    for inner in inward[shared + 1 :]:
        if (inner.file, inner.function) in builders or inner.function == "__init__":
            break
        site = inner
    return site
