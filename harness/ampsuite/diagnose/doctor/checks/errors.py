"""Errors that torch or a library raises: whether each is torch's bug, a dtype's, or neither."""

import re
import traceback

import torch

from ampsuite.causes import CAUSES, recorded
from ampsuite.compat.patching import with_subclasses
from ampsuite.compat.tensors import SIXTEEN_BIT, autocast_dtype
from ampsuite.diagnose import sites
from ampsuite.diagnose.doctor.checks import dtype_errors
from ampsuite.diagnose.doctor.observe.events import Optimizer, StepAttempt
from ampsuite.diagnose.doctor.observe.op_log import Op
from ampsuite.diagnose.doctor.observe.run import Check, Fault, WatchedRun, headline

_DTYPE_WORDS = {
    "bf16": r"BFloat16|bfloat16|\bbf16",
    "fp16": r"Half|\bhalf\b|\b[Ff]loat16|\b(fp|FP)16",
    "fp32": r"\bFloat(?!ing|16)|\bfloat(32)?\b|\bfp32",
    "fp64": r"Double|\bdouble\b|float64",
    "integer": r"\b(Long|Int|Byte|long int|unsigned char|u?int(8|32|64))",
}
_LACKS_KERNEL = re.compile(
    r"(?i)not (yet )?implemented|unsupported|(not|n't|only) (currently )?support|no kernel"
)
_DIFFERS = re.compile(r"(?i)(same|mixed|different) (scalar |d|data ?)?type|dtypes? .*match")


class Errors(Check):
    """Looks an error up in the catalogue and the records, and otherwise replays the call."""

    def __init__(self, run: WatchedRun) -> None:
        super().__init__(run)
        self._stepping: Optimizer | None = None
        self._unretried: set[tuple[str, str, str]] = set()

    def on_step_begins(self, step: StepAttempt) -> None:
        self._stepping = step.optimizer

    def on_step_ends(self, step: StepAttempt) -> None:
        self._stepping = None

    def on_op(self, op: Op) -> None:
        self._unretried.discard(_attempt(op))

    def on_error(self, error: Exception, op: Op | None) -> None:
        run, text = self.run, str(error)
        if not run.is_unexplained(error):
            return
        proofs = (each for each in CAUSES.values() if each.proven_by)
        if cause := next((each for each in proofs if re.search(each.proven_by, text)), None):
            evidence = f"{cause.summary} The error: {headline(error)}"
            run.report(cause.id, sites.of_error(error), evidence, explains=error)
        elif "returned nan values" in text and run.scalers:
            run.note(
                "Anomaly mode stops at the first overflow, which a scaler causes on purpose and "
                "would have skipped. Turn it off while a scaler is enabled."
            )
        elif fault := self._of_this_release(error, op) or self._of_dtypes(error, op):
            self._report(fault, error, op)

    def _of_this_release(self, error: Exception, op: Op | None) -> Fault | None:
        """A name that this release of torch lacks, or a recorded bug that it has."""
        run, release, site = self.run, str(torch.__version__), sites.of_error(error)
        if api := recorded.missing_api(headline(error)):
            return Fault("torch-too-old", site, f"This is torch {release}. {api.advice}")
        # The same words, from an op or a model that runs outside autocast, are the script's doing.
        is_plain_forward = (op or run.thread.modules) and not run.in_backward
        uses_amp = run.seen.precisions or run.seen.has_scaler or run.seen.policy
        if not (autocast_dtype() or (uses_amp and not is_plain_forward)):
            return None
        stack = traceback.StackSummary.extract(reversed(sites.frames_of(error))).format()
        names = [op.name if op else "", *(type(each).__name__ for each in run.thread.modules)]
        text = "".join([*stack, f"{type(error).__name__}: {error}\n", " ".join(names)])
        if bug := recorded.known_bug(text, release):
            evidence = f"This is torch {release}, and the fault is torch's: {bug.title}."
            return Fault("torch-bug", site, evidence, remedy=bug.advice, scenario=bug.id)
        return None

    def _of_dtypes(self, error: Exception, op: Op | None) -> Fault | None:
        run, call = self.run, dtype_errors.examine(self.run, error, op)
        lacks_kernel = _lacks_kernel(_message(error), call)
        if lacks_kernel is None:
            return None
        if lacks_kernel:
            known = recorded.missing_kernel(str(error), str(torch.__version__))
            return dtype_errors.no_kernel(run, call, known.advice if known else "")
        in_step = self._stepping and dtype_errors.in_optimizer(run, call, self._stepping)
        return in_step or self._in_custom_function(error) or dtype_errors.mismatch(run, call)

    def _in_custom_function(self, error: Exception) -> Fault | None:
        """A clash of dtypes inside an `autograd.Function` that autocast fed."""
        frames = [sites.of_frame(*each) for each in reversed(sites.frames_of(error))]
        own = [site for site in frames if site.function in ("forward", "backward")]
        kinds = with_subclasses(torch.autograd.Function)
        methods = [(k.forward, k.backward) for k in kinds if not k.__module__.startswith("torch.")]
        inside = [site for site in own if any(sites.lies_in(site, *pair) for pair in methods)]
        if not inside or not self.run.seen.precisions:
            return None
        later = frames[frames.index(inside[-1]) :]
        site = next((each for each in later if sites.is_users(each.file)), sites.of_error(error))
        return Fault(
            "custom-function-dtype",
            site,
            f"A custom function's `{site.function}` gets 16-bit tensors from autocast, and mixes "
            "them with fp32 ones outside it.",
        )

    def _report(self, fault: Fault, error: Exception, op: Op | None) -> None:
        """A script that catches the error and goes another way has no fault."""
        run, said = self.run, headline(error)
        applied, by_user = run.seen.steps_applied, sites.called_by_user()
        attempt = _attempt(op) if op else ("", "", said)
        self._unretried.add(attempt)
        run.events.listen(self, attempt[0])

        def holds() -> bool:
            is_stuck = applied == run.seen.steps_applied and attempt in self._unretried
            return run.crash == said or (is_stuck and (by_user or run.ended_badly))

        run.report(*fault, holds=holds, explains=error)


def _lacks_kernel(text: str, call: dtype_errors.FailedCall) -> bool | None:
    """True for a missing kernel, false for operands that differ, None if dtypes are not at fault.

    A replay decides where it can, whatever the wording. The words decide the rest.
    """
    named = {dtype for dtype, words in _DTYPE_WORDS.items() if re.search(words, text)}
    narrow, is_mixed = named & {"fp16", "bf16"}, len(call.dtypes) > 1
    says_lacks, says_differ = _LACKS_KERNEL.search(text), _DIFFERS.search(text)
    if call.works_in and is_mixed:
        return bool(says_lacks and narrow) and call.works_in == [torch.float32]
    if call.works_in and call.dtypes[0] in SIXTEEN_BIT and not autocast_dtype():
        return True
    # A kernel that takes only 16 bits refuses fp32, in words that name them both.
    if len(narrow) == 2 and call.dtypes == [torch.float32]:
        return False
    if narrow and says_lacks and not says_differ:
        return True
    if (says_differ and is_mixed) or (len(named) > 1 and (narrow or named == {"fp32", "fp64"})):
        return False
    fails_in_16_bits = call.works_in and call.dtypes[0] in SIXTEEN_BIT
    return True if fails_in_16_bits or call.needs_autocast_off else None


def _attempt(op: Op) -> tuple[str, str, str]:
    return op.name, op.site.file, op.site.function


def _message(error: Exception) -> str:
    """Without the source lines that TorchScript, the compiler or a worker quotes."""
    return "\n".join(line for line in str(error).splitlines() if not line.startswith(" "))
