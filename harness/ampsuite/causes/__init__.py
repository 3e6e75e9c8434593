"""The catalogue of root causes, shared by the cases, the diagnosis tools and the site.

Each `Cause` is plain data: what goes wrong, how to fix it, how to tell it from similar causes, and
what a log says when it happens. The entries are in `scaler`, `dtypes`, `numbers` and
`environment`. `matcher` finds their symptoms in a text and ranks them, and `recorded` looks an
error up in what the suite has recorded. All of it needs only the standard library.

People put the ids in scripts and ignore lists, so an id is never renamed.
"""

from ampsuite.causes import dtypes, environment, numbers, scaler
from ampsuite.causes.model import FAMILIES, Cause

CAUSES: dict[str, Cause] = {
    cause.id: cause for module in (scaler, dtypes, numbers, environment) for cause in module.CAUSES
}

__all__ = ["CAUSES", "FAMILIES", "Cause"]
