"""A case's stand-alone scripts, as a record holds them. They are much alike, and so are packed."""

import base64
import json
import zlib
from dataclasses import dataclass

from ampsuite.results.records.model import CaseText

MAX_BYTES = 4_000_000  # of one case's scripts, unpacked


@dataclass(frozen=True)
class ScriptPair:
    """Whole files. Each starts with a header of comments, which ends at the first blank line."""

    broken: str | None  # None for a control or an invariant
    fixed: str  # or the only one


def pack_scripts(scripts: dict[str, ScriptPair]) -> str:
    pairs = {result_id: [pair.broken, pair.fixed] for result_id, pair in scripts.items()}
    return base64.b64encode(zlib.compress(json.dumps(pairs).encode(), 9)).decode()


def scripts_of(case: CaseText) -> dict[str, ScriptPair]:
    """By result id. Empty if the record has none, or if they are damaged or too large."""
    try:
        pairs = json.loads(
            zlib.decompressobj().decompress(base64.b64decode(case.scripts), MAX_BYTES)
        )
        return {
            result_id: ScriptPair(broken, fixed)
            for result_id, (broken, fixed) in pairs.items()
            if isinstance(broken, str | None) and isinstance(fixed, str)
        }
    except (ValueError, TypeError, AttributeError, RecursionError, zlib.error):
        return {}
