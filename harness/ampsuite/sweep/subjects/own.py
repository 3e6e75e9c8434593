"""The suite's own subjects: what real models use and torch's tables lack."""

from ampsuite.sweep.subjects import (
    attention,
    distributions,
    extensions,
    functions,
    fusions,
    layers,
    layouts,
    scaling,
    state_propagation,
)

_KINDS = (
    *(attention, functions, fusions, layouts, layers),
    *(distributions, extensions, state_propagation, scaling),
)

SUBJECTS = tuple(subject for kind in _KINDS for subject in kind.SUBJECTS)
# Further samples of subjects that the tables have. They come after the tables' own.
LATER = functions.LATER + functions.LONG_SUMS + functions.LARGE_VALUES
