"""Reads the scripts in doctor_corpus/, whose README gives the format, and judges a diagnosis."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from ampsuite.diagnose.doctor.diagnosis import Diagnosis

CORPUS = Path(__file__).with_name("doctor_corpus")
NEED_AN_ENVIRONMENT = ("frameworks", "ranks")
SHARDED = ("fsdp", "deepspeed")  # these fork their ranks, and run only when named
_ALL = {path.stem for path in CORPUS.glob("*.txt")}
GROUPS = sorted(_ALL - {"preludes", *NEED_AN_ENVIRONMENT, *SHARDED})

_SKIPPING = ("many-skips", "no-step-applied")
_MARK = re.compile(r"\s*#([-+!]+)$")
# The scripts are written for the CPU. Each edit keeps the line numbers.
_FOR_CUDA = {
    '"cpu"': '"cuda"',
    "torch.cpu.amp": "torch.cuda.amp",
    ".numpy()": ".cpu().numpy()",
    "torch.from_numpy(": "torch.as_tensor(",
    "shuffle=True": 'shuffle=True, generator=torch.Generator("cuda")',
}


@dataclass(frozen=True)
class Script:
    name: str
    cause: str | None  # None for a healthy one
    source: str
    lines: frozenset[int]  # where the fault was made
    flags: frozenset[str] = frozenset()  # the words of its header that begin with "!"

    @property
    def known_miss(self) -> bool:
        return bool(self.cause) and "!known-miss" in self.flags

    def source_for(self, device: str) -> str:
        source = self.source
        for old, new in _FOR_CUDA.items() if device == "cuda" else ():
            source = source.replace(old, new)
        return source

    def problems(self, diagnosis: Diagnosis) -> list[str]:
        problems = ["the doctor failed"] * bool(diagnosis.own_faults)
        first = diagnosis.findings[0] if diagnosis.findings else None
        if self.cause is None:
            # Some only compute a few tensors, and call no model.
            statuses = (
                _SKIPPING if "!skips-most-steps" in self.flags else ("healthy", "no-training")
            )
            is_alarm = first or (diagnosis.status not in statuses and not diagnosis.crash)
            return problems + ["false alarm"] * bool(is_alarm) + ["crashed"] * bool(diagnosis.crash)
        if first is None or first.cause != self.cause:
            return [*problems, "wrong cause"]
        is_placed = Path(first.file).name == "train.py" and first.line in self.lines
        return problems if is_placed else [*problems, "wrong line"]


def scripts(groups: Iterable[str] = GROUPS, folder: Path = CORPUS) -> Iterator[Script]:
    preludes = {f"+{name}": body for (name,), body in _entries(folder, "preludes")}
    for (name, *words), body in (entry for group in groups for entry in _entries(folder, group)):
        cause = next((word for word in words if word[0] not in "+!"), None)
        text = "".join(preludes[word] for word in words if word[0] == "+") + body
        flags = frozenset(word for word in words if word[0] == "!")
        if cause:
            yield Script(name, cause, *_version(text, "+"), flags)
        if not cause or re.search(r"#[-+]!?$", body, flags=re.M):
            healthy = f"{name}/fixed" if cause else name
            yield Script(healthy, None, *_version(text, "-"), flags)


def _entries(folder: Path, group: str) -> Iterator[tuple[list[str], str]]:
    text = (folder / f"{group}.txt").read_text(encoding="utf-8")
    _, *parts = re.split(r"^== (.*) ==\n", text, flags=re.M)
    return zip(map(str.split, parts[::2]), parts[1::2], strict=True)


def _version(text: str, without: str) -> tuple[str, frozenset[int]]:
    kept, faulty = [], set()
    for line in text.splitlines():
        marks = found[1] if (found := _MARK.search(line)) else ""
        if without not in marks:
            kept.append(_MARK.sub("", line))
            faulty |= {len(kept)} if "!" in marks else set()
    return "\n".join(kept) + "\n", frozenset(faulty)
