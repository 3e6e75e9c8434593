"""A finding's script: the trial's own source, and a few lines that look for the difference."""

import contextlib
import io
import itertools
import re

from ampsuite.sweep import source
from ampsuite.sweep.judge import Difference, reference_of
from ampsuite.sweep.observe import execute, restoring
from ampsuite.sweep.trial import SweepTrial

MAX_LINES = 30
HANG_SECONDS = 120
CANNOT_TELL = 125  # the exit status on which a bisection skips a release

# Python's own status for an uncaught exception is 1, which would say that the bug shows.
_GUARD = f"sys.excepthook = lambda *error: (sys.__excepthook__(*error), os._exit({CANNOT_TELL}))"
_STATE = (
    "def state(): return ((torch.eye(1, device=DEVICE) @ torch.eye(1, device=DEVICE)).dtype, "
    "torch.autocast(DEVICE).fast_dtype, torch.is_autocast_cache_enabled(), "
    "torch.autocast_increment_nesting(), torch.autocast_decrement_nesting())"
)
_ONE_LINE_FUNCTION = re.compile(r"^def (\w+)\(([^)]*)\): return ")
_COMPOUND = re.compile(r"\s*(@|(def|class|if|for|with|try|except|finally|else)\b)")


def script(trial: SweepTrial, difference: Difference) -> str:
    """Without its heading, for which a line is left."""
    first, *rest = "\n".join(source.parts(trial)).splitlines()
    ending = [line.replace("DEVICE", f'"{trial.device}"') for line in _check(trial, difference)]
    return "\n".join(_folded(_pruned([first, _GUARD, *rest, *ending]), MAX_LINES - 1)) + "\n"


def shows(text: str, device: str) -> bool:
    """Whether the script ends with status 1, when it is run in this process."""
    with restoring(device), contextlib.redirect_stdout(io.StringIO()):
        try:
            execute([text.replace(_GUARD, "pass")])
        except SystemExit as stop:
            return bool(stop.code)
        except Exception:
            return False
    return False


def _call(trial: SweepTrial, tried: bool) -> str:
    return f"run({tried}, {trial.amp}, {list(trial.dtypes)})"


def _check(trial: SweepTrial, difference: Difference) -> list[str]:
    tried, reference = _call(trial, True), _call(reference_of(trial), False)
    side, index = difference.place
    pair = [f"want = {reference}[{side}][{index}]", f"got = {tried}[{side}][{index}]"]
    match difference.kind:
        case "raises":
            return [
                reference,
                "import traceback",
                f"try: {tried}",
                "except Exception as error:",
                f"    if {difference.expected!r} not in traceback.format_exc(): raise",
                '    sys.exit(f"raises, and its reference does not: {error}")',
            ]
        case "swallows":
            return [
                "def raises(work):",
                "    try: work()",
                "    except Exception: return True",
                f"if raises(lambda: {reference}) and not raises(lambda: {tried}):",
                '    sys.exit("its reference raises, and it does not")',
            ]
        case "crash" if difference.message:  # of CUDA's, which arrives as an exception
            return [
                f"{reference}; torch.cuda.synchronize()",
                f"try: {tried}",
                "finally:",
                "    try: torch.cuda.synchronize()",
                '    except RuntimeError as error: sys.exit(f"a kernel fails: {error}")',
            ]
        case "crash" | "hang":
            child = (
                f'(__import__("signal").alarm({HANG_SECONDS}), {reference}, {tried}, os._exit(0))'
            )
            return [
                f"status = os.waitpid(os.fork() or {child}, 0)[1]",
                'if os.WIFSIGNALED(status): sys.exit(f"ended by signal {os.WTERMSIG(status)}")',
                "sys.exit(os.WEXITSTATUS(status))",
            ]
        case "state":
            return [
                _STATE,
                "before = state()",
                f"with contextlib.suppress(Exception): {tried}",
                'if state() != before: sys.exit(f"autocast was {before}, and is {state()}")',
            ]
        case "warning":
            return [
                "import warnings",
                "torch.set_warn_always(True)",
                "with warnings.catch_warnings(record=True) as caught:",
                '    warnings.simplefilter("always")',
                f"    {tried}",
                f"if any({difference.message[:40]!r} in str(w.message) for w in caught):",
                '    sys.exit(f"warns: {[str(w.message) for w in caught]}")',
            ]
        case "lost":
            return [*pair, 'if got is None and want is not None: sys.exit("a gradient is lost")']
        case "shape":
            return [
                f"want = [t.shape for t in tensors({reference})]",
                f"got = [t.shape for t in tensors({tried})]",
                'if got != want: sys.exit(f"the shapes are {got}, and not {want}")',
            ]
        case "dtype":
            wanted = difference.expected if trial.transform.against_fp32 else "[want.dtype]"
            return [
                *pair,
                f'if got.dtype not in {wanted}: sys.exit(f"{{got.dtype}}, not {{{wanted}}}")',
            ]
        case _:
            allowed = f"{difference.allowed:.2g}"
            return [
                *pair,
                "gap = (got.cdouble() - want.cdouble())[want.isfinite()].norm()",
                f"if not gap <= {allowed}: sys.exit("
                f'f"{{gap:.2g}} from a reference of norm {{want.cdouble().norm():.2g}}; '
                f'rounding explains {allowed}")',
            ]


def _pruned(lines: list[str]) -> list[str]:
    """Without the helpers that nothing calls."""
    for name in ("score", "region"):
        if sum(f"{name}(" in line for line in lines) == 1:
            start = next(at for at, line in enumerate(lines) if line.startswith(f"def {name}("))
            del lines[start : start + 2]
    return lines


def _depth(line: str) -> int:
    return len(line) - len(line.lstrip())


def _folded(lines: list[str], room: int) -> list[str]:
    """Joins lines, the shortest first, until they fit."""
    while len(lines) > room:
        joins = []
        for at, (line, then) in enumerate(itertools.pairwise(lines)):
            if _COMPOUND.match(then):
                continue
            ends_block = at + 2 == len(lines) or _depth(lines[at + 2]) <= _depth(line)
            if line.endswith(":") and ends_block:
                joins.append((len(line + then) - 60, at, f"{line} {then.lstrip()}"))
            elif not _COMPOUND.match(line) and _depth(line) == _depth(then):
                joins.append((len(line + then), at, f"{line}; {then.lstrip()}"))
        if joins:
            _, at, joined = min(joins)
            lines[at : at + 2] = [joined]
        elif any(map(_ONE_LINE_FUNCTION.match, lines)):
            lines = [_ONE_LINE_FUNCTION.sub(r"\1 = lambda \2: ", line) for line in lines]
        else:
            break
    return lines
