"""The stand-alone scripts of a trial, for `ampsuite repro` and for the record."""

import functools
import inspect
from collections.abc import Iterable
from dataclasses import replace

from packaging.version import Version

from ampsuite.case import ANY_CARD, CORRECT, Invariant, Scenario, needs
from ampsuite.case.run import DTYPES
from ampsuite.common.gpus import PROFILES
from ampsuite.common.paths import is_built_in
from ampsuite.results.records.credentials import secrets_in_code, without_credentials
from ampsuite.results.records.schema import ScriptPair, pack_scripts
from ampsuite.results.records.write import publishes_source
from ampsuite.runner.loading import Trial, import_places, load, module_of
from ampsuite.runner.scripts.flatten.program import flatten
from ampsuite.runner.scripts.flatten.setting import CPU_SCALER, Setting
from ampsuite.runner.scripts.flatten.source import CannotFlattenError
from ampsuite.runner.scripts.header import Span, header, running_release, spans

_OBSERVED = """\
def run_the_scenario():
    import torch

    from ampsuite.case import Run
    from ampsuite.common.gpus import PROFILES
    from ampsuite.runner.observe import amp_dtype, prepared

    device = {device}
    run = Run(device, {dtype}, variant={variant!r}, steps={steps}, card={card})
    run.real_gpu, run.precision = {real_gpu}, {precision!r}
    run.scaling = not run.without_fp16
    with prepared(run):
        for step, loss in enumerate(CASE.scenarios[{index}].{form}(run) or ()):
            outcome = "applied" if run.moved() else "skipped"
            print(f"step {{step}}: loss {{loss.item():.4g}}, {{outcome}}")
    print(run.notes or "done")

"""
_ONE_PROCESS = """
if __name__ == "__main__":
    run_the_scenario()
"""
_TWO_RANKS = """
def rank_main(rank, folder):
    import torch

    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    run_the_scenario()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    import tempfile

    import torch

    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(rank_main, (folder,), nprocs=2)
"""


def scripts(trial: Trial, shim: bool = False) -> ScriptPair:
    """With `shim`, a script for a release whose CPU has no scaler brings one along."""
    spec, own = trial.spec, not is_built_in(trial.path)
    card = PROFILES.get("k80" if spec.card == ANY_CARD else spec.card or "")
    found = spans(trial, card)
    setting = replace(_setting(trial, found), card=card, shim=shim)
    names = ["broken", "fixed"] if isinstance(spec, Scenario) else ["form"]
    forms = [getattr(spec, name) for name in names]
    remarks = _remarks(trial, setting)
    try:
        if own:
            raise CannotFlattenError("only then is it sure to do what the case does")
        flat = [flatten(form, setting, beside=forms) for form in forms]
        codes = [each.code for each in flat]
        first = max((each.needs_release for each in flat), key=Version)
        if found and Version(first) > Version(found[0].first):
            emulated = "GradScaler" in codes[0] and Version(found[0].first) < Version(CPU_SCALER)
            older = f" Before {CPU_SCALER}, the scaler was emulated." * (
                emulated and not found[0].unseen
            )
            remarks.append(f"As written it needs torch {first} or later.{older}")
    except CannotFlattenError as error:
        codes = [_whole_file(trial, setting, name) for name in names]
        remarks.append(f"This is the whole case file, and needs ampsuite, because {error}.")
    title = inspect.cleandoc(module_of(trial.path).__doc__ or "").partition("\n")[0]
    texts = [
        f"{header(trial, title, found, name == 'fixed', remarks)}\n\n{code}"
        for name, code in zip(names, codes, strict=True)
    ]
    return ScriptPair(texts[0] if len(texts) > 1 else None, texts[-1])


def packed_scripts(trials: Iterable[Trial]) -> str:
    """Of one case, for its record. A script that cannot be made must not cost the verdicts."""
    found = {}
    for trial in (each for each in trials if is_built_in(each.path) or publishes_source()):
        try:
            pair = scripts(trial)
        except Exception:  # such as from a case's own `expect`, which its verdict then reports
            continue
        if not is_built_in(trial.path):
            pair = _without_its_secrets(pair, inspect.getsource(module_of(trial.path)))
        found[trial.id] = pair
    return pack_scripts(found) if found else ""


def _without_its_secrets(pair: ScriptPair, source: str) -> ScriptPair:
    """A script may hold a constant's value without its name, by which a record would know it."""
    clean = functools.partial(without_credentials, secrets=secrets_in_code(source), is_code=True)
    return ScriptPair(pair.broken and clean(pair.broken), clean(pair.fixed))


def _setting(trial: Trial, found: list[Span]) -> Setting:
    spec, release = trial.spec, running_release()
    failing = [span for span in found if span.outcome is not CORRECT]
    if failing and is_built_in(trial.path):  # a mended bug's script has to run where it shows
        release = min(release, failing[-1].last, key=Version)
    device = "cpu" if needs.cpu in trial.needs else "cuda" if needs.cuda in trial.needs else None
    return Setting(
        release,
        device,
        trial.variant,
        spec.steps,
        trains=not isinstance(spec, Invariant),
        ranks=spec.ranks,
        any_gpu=spec.card == ANY_CARD,
        shows_weights=any(getattr(span.outcome, "in_weights", False) for span in failing),
        precision=trial.precision,
    )


def _remarks(trial: Trial, setting: Setting) -> list[str]:
    remarks = ["It needs a CUDA GPU."] * (setting.device == "cuda")
    if setting.card:
        where = "Without a card, torch" if setting.any_gpu else "torch"
        remarks.append(f"{where} is told that it has a {setting.card.name}, which is emulated.")
    if needs.cuda_policy in trial.needs:
        remarks.append("Without a card, CUDA's autocast is emulated on fake tensors.")
    if setting.shim and Version(setting.release) < Version(CPU_SCALER):
        remarks.append("On a CPU, this release's scaler is emulated.")
    return remarks


def _search_path(trial: Trial) -> str:
    root, *_ = places = import_places(trial.path)
    names = [place.relative_to(root).as_posix() for place in places]
    return f"import sys\n\nsys.path[:0] = {names}  # run it from the project's root\n\n"


def _whole_file(trial: Trial, setting: Setting, form: str) -> str:
    lines = inspect.getsource(module_of(trial.path)).splitlines()
    future = [line for line in lines if line.startswith("from __future__ ")]
    profile = next((name for name, card in PROFILES.items() if card == setting.card), None)
    main = _OBSERVED.format(
        device=repr(setting.device)
        if setting.device
        else '"cuda" if torch.cuda.is_available() else "cpu"',
        dtype="amp_dtype(device)" if trial.precision in ("", "fp16") else DTYPES[trial.precision],
        precision=trial.precision,
        variant=trial.variant,
        steps=setting.steps,
        card=f"PROFILES.get({profile!r})",
        real_gpu='device == "cuda"' if setting.any_gpu else False,
        index=load(trial.path).scenarios.index(trial.spec),
        form=form,
    )
    rest = [line for line in lines if line not in future]
    start = _TWO_RANKS if setting.ranks else _ONE_PROCESS
    return "\n".join([*future, _search_path(trial), *rest, "", "", main + start])
