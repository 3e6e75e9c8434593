"""Finds the trial that a user names, and gives its script."""

import difflib
import re

import torch

from ampsuite.common.paths import case_files, case_id, own_folders
from ampsuite.compat.shim import needs_shim
from ampsuite.errors import UserError
from ampsuite.runner.loading import Trial, require_case, trials
from ampsuite.runner.scripts.build import scripts


def find_trial(wanted: str) -> Trial:
    """A result's id; `case:scenario`; or a case's id, which stands for its first broken form."""
    wanted = re.sub(r"^([^:\[]+):(.+)", r"\1[\2]", wanted)
    case = wanted.partition("[")[0]
    paths = {case_id(path): path for path in case_files(own_folders())}
    if case not in paths:
        near = " or ".join(difflib.get_close_matches(case, paths, n=2))
        hint = f"did you mean {near}?" if near else "`ampsuite list` names them"
        raise UserError(f"no case {case!r}; {hint}")
    require_case(paths[case])
    found = trials(paths[case])
    if wanted == case:
        return next((trial for trial in found if trial.cause), found[0])
    for trial in found:
        if wanted in (trial.id, f"{case}[{trial.scenario}]"):
            return trial
    raise UserError(f"no scenario {wanted!r}; there are {', '.join(t.id for t in found)}")


def script(result_id: str, fixed: bool = False) -> str:
    pair = scripts(find_trial(result_id), shim=needs_shim("cpu") and not torch.cuda.is_available())
    return pair.fixed if fixed or pair.broken is None else pair.broken
