"""What `--gpu` runs for each GPU profile, and what that says of the GPU. All of it is emulated."""

from dataclasses import replace
from typing import TYPE_CHECKING

from ampsuite.common.gpus import CUDA_RULES, FIRST_EMULATED_RELEASE, NO_NATIVE_BF16, PROFILES
from ampsuite.common.paths import is_built_in
from ampsuite.results.history.problems import GPU_UNSUPPORTED
from ampsuite.results.records.schema import Environment, Result
from ampsuite.results.table.model import FORUM_CASES

if TYPE_CHECKING:
    from ampsuite.runner.loading import Trial


def runs_for(trial: "Trial", profiles: list[str]) -> dict[str | None, list[str]]:
    """Each profile under which the trial runs, with the profiles whose records get that result.

    A scenario that asks about the GPU runs once for each. A forum scenario that does not ask
    would do the same work on each, so it runs once: under CUDA's rules, or before 2.4 the CPU's.
    """
    from ampsuite.case import ANY_CARD
    from ampsuite.compat.api import at_least

    if not profiles:
        return {None: []}
    gpus = [name for name in profiles if name in PROFILES]
    if trial.spec.card:
        return {name: [name] for name in gpus if trial.spec.card in (ANY_CARD, name)}
    runs: dict[str | None, list[str]] = {CUDA_RULES: [CUDA_RULES]} if CUDA_RULES in profiles else {}
    if gpus and is_built_in(trial.path) and trial.case in FORUM_CASES:
        rules = CUDA_RULES if at_least(FIRST_EMULATED_RELEASE) else None
        runs[rules] = [*runs.get(rules, []), *gpus]
    return runs


def expected_on(profile: Environment, shared: Result) -> Result:
    """The result of a run that several profiles share, allowing for what this GPU lacks."""
    gpu = profile.gpu
    assert gpu is not None
    if not shared.ok:
        return replace(shared, evidence="emulated", curves={})
    skipped = Result(shared.id, shared.case, "unsupported", True, "emulated")
    skipped = replace(skipped, scenario=shared.scenario, precision=shared.precision)
    if gpu.kernels is False:
        reason = f"this wheel has no kernels for the {gpu.name}"
        return replace(skipped, message=reason, cause=GPU_UNSUPPORTED)
    if shared.precision == "bf16" and "bf16" not in gpu.native:
        return replace(skipped, message=NO_NATIVE_BF16, cause=shared.cause)
    return replace(shared, evidence="emulated", curves={}, seconds=0.0)
