"""The source text of a trial. The sweep runs it, and a finding's script is the same text."""

import re
from collections.abc import Iterable

from ampsuite.compat.script_lines import IMPORT_FLATTEN
from ampsuite.sweep.subjects.model import NAMES, Sample
from ampsuite.sweep.trial import SweepTrial

_TOOLS = (
    "def tensors(tree):",
    "    return [t for t in tree_flatten(tree)[0] if torch.is_tensor(t)]",
    "def score(tree):",
    "    return sum(((t * torch.linspace(-1, 2, t.numel(), device=DEVICE).view(t.shape))"
    ".real.sum() for t in tensors(tree)), torch.zeros(()))",
    "def region(amp):",
    "    return torch.autocast(DEVICE, amp) if amp else contextlib.nullcontext()",
)
# On both sides: TF32 has fp16's mantissa, and fp32 results are taken as exact.
_NO_TF32 = "torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False"


def indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def parts(trial: SweepTrial) -> list[str]:
    """In pieces, since most of them recur and need compiling only once."""
    imports = ["import contextlib, os, sys, torch", IMPORT_FLATTEN, *trial.transform.imports]
    imports += [_NO_TF32] * (trial.device == "cuda")
    net = _net(trial.sample, with_plain=trial.transform.against_fp32)
    pieces = [imports, net, _build(trial.sample, trial.device), _TOOLS, _run(trial)]
    return ["\n".join(lines).replace("DEVICE", f'"{trial.device}"') for lines in pieces]


def _net(sample: Sample, with_plain: bool) -> list[str]:
    names = ", ".join(NAMES[: len(sample.operands)])
    methods = [f"def forward(self, {names}):", *indented(sample.body)]
    if sample.plain and with_plain:
        methods += [f"def plain(self, {names}):", *indented(sample.plain)]
    text = "\n".join(sample.prologue + sample.members + sample.body)
    imports = [f"import {name}" for name in ("torchvision", "torchaudio") if f"{name}." in text]
    if re.search(r"\bF\.", text):
        imports.append("import torch.nn.functional as F")
    return [*imports, *sample.prologue, "class Net(torch.nn.Module):", *indented(methods)]


def _build(sample: Sample, device: str) -> list[str]:
    # On a CPU, torch.manual_seed would spend most of a small trial on queueing a call for CUDA.
    seed = "torch.default_generator.manual_seed(0)" if device == "cpu" else "torch.manual_seed(0)"
    lines, floats = [seed, "net = Net()", *sample.members], 0
    for name, operand in zip(NAMES, sample.operands, strict=False):
        value = f"({operand.source})" if re.search(r" [-+*/] ", operand.source) else operand.source
        if operand.role == "as is":
            lines.append(f"{name} = {value}.to(DEVICE)")
            continue
        # Values that every dtype holds exactly, so that the reference has the same operands.
        trained = ".requires_grad_()" * (operand.role == "trained")
        lines.append(f"{name} = {value}.bfloat16().to(DEVICE, dtypes[{floats}]){trained}")
        floats += 1
    net = "net" if device == "cpu" else "net.to(DEVICE)"
    lines.append(f"return {net}, [{', '.join(NAMES[: len(sample.operands)])}]")
    return ["def build(dtypes):", *indented(lines)]


def _run(trial: SweepTrial) -> list[str]:
    lines = trial.transform.whole or _call_under_autocast(trial)
    body = indented(["net, inputs = build(dtypes)", *lines])
    return ["def run(tried, amp, dtypes):", *body, *trial.transform.around]


def _call_under_autocast(trial: SweepTrial) -> list[str]:
    transform, earlier = trial.transform, trial.earlier
    reference = (
        "net.plain" if transform.against_fp32 and trial.sample.plain else transform.reference
    )
    lines = [*(["net.eval()"] * (not trial.training)), *transform.setup]
    lines.append(
        "f = net"
        if transform.tried == reference
        else f"f = ({transform.tried}) if tried else ({reference})"
    )
    inside = ["out = f(*inputs)"]
    if earlier and earlier.inside:
        inside = [*earlier.lines, *inside]
    elif earlier:
        lines += earlier.lines
    if not trial.training:
        lines += [f"with {transform.region}, torch.no_grad():", *indented(inside)]
        return [*lines, "return tensors(out), []"]
    backward = ["loss = score(out)", *transform.backward]
    lines += [f"with {transform.region}:", *indented(inside)]
    lines += indented(backward) if trial.backward_inside else backward
    return [*lines, f"return tensors(out), {transform.gradients}"]
