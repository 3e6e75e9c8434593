"""Which modules a failed pass points to. A wrong guess costs trials, and never a wrong plan."""

import itertools
import math
from collections.abc import Iterator, Mapping

from ampsuite.compat import tolerances
from ampsuite.diagnose.audit.places import is_inside
from ampsuite.diagnose.audit.sketches import Sketch
from ampsuite.diagnose.audit.watching import SeenPass, Spot


def caught(seen: SeenPass) -> list[str]:
    """Those that raised or overflowed. An fp32 input often mends functional code after it."""
    names = [seen.error_at.module] if seen.error_at else []
    for overflow in seen.overflows:
        module, after = overflow.at.module, overflow.after
        is_functional = module is None or (after is not None and is_inside(after, module))
        names += [after, module] if is_functional else [module]
    return [name for name in dict.fromkeys(names) if name is not None]


def ranked(seen: SeenPass, reference: SeenPass) -> list[str]:
    """Every module that ran, the likeliest first."""
    parents = {_parent(name) for name in reference.modules if name}
    leaves = [name for name in reversed(reference.modules) if name not in parents]
    in_16_bits = {name for name in leaves if name in seen.peaks}
    opinions = [
        _where_error_jumps(seen.layers, reference.layers),
        [name for name in _by_sensitivity(reference) if name in in_16_bits],
    ]
    if seen.gradients:
        opinions.insert(0, _where_error_jumps(seen.layer_gradients, reference.layer_gradients))
    likely = [name for row in itertools.zip_longest(*opinions) for name in row if name]
    # Keeping a container keeps all that is in it, so the small ones come first.
    containers = sorted(reference.modules, key=lambda name: -name.count(".") - bool(name))
    return list(dict.fromkeys([*likely, *leaves, *containers]))


def _parent(name: str) -> str:
    return name.rpartition(".")[0]


def errors_by_call(
    ours: Mapping[Spot, Sketch], theirs: Mapping[Spot, Sketch]
) -> Iterator[tuple[str, float]]:
    """Call by call: a layer that is used twice may be at fault only the second time."""
    for spot, each in ours.items():
        if spot in theirs and each.shape == theirs[spot].shape:
            yield spot[0], each.error(theirs[spot])


def errors_by_layer(ours: Mapping[Spot, Sketch], theirs: Mapping[Spot, Sketch]) -> dict[str, float]:
    errors: dict[str, float] = {}
    for name, error in errors_by_call(ours, theirs):
        errors[name] = max(errors.get(name, 0.0), error)
    return errors


def _where_error_jumps(ours: Mapping[Spot, Sketch], theirs: Mapping[Spot, Sketch]) -> list[str]:
    """Each layer that doubles the error so far, and the one that fed it."""
    jumps: list[tuple[float, str, str]] = []
    level, previous = 0.01, ""
    for name, error in errors_by_call(ours, theirs):
        if error > 2 * level:
            jumps.append((error / level, name, previous))
            level = error
        previous = name
    return [name for _, *names in sorted(jumps, reverse=True) for name in names]


def _by_sensitivity(reference: SeenPass) -> list[str]:
    """By how far the loss moves when a layer's output is rounded."""
    scores = {}
    for spot, gradient in reference.layer_gradients.items():
        output = reference.layers[spot]
        size = tolerances.size(output.values) * tolerances.size(gradient.values)
        scores[spot] = size / math.sqrt(math.prod(output.shape))
    return [name for name, _ in sorted(scores, key=scores.__getitem__, reverse=True)]
