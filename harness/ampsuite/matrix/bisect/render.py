"""A bisection's answer, as text for a bug report and as JSON."""

import json
import platform
from collections.abc import Iterator

from ampsuite import __version__
from ampsuite.matrix.bisect.search import Answer, Boundary
from ampsuite.results.formatting import one_line
from ampsuite.results.records.write import redact


def as_text(answer: Answer, command: str) -> str:
    lines = [*_conclusion(answer), "", "Releases tried; the same letter is the same behaviour:"]
    letters = _letters(answer)
    width = max(map(len, answer.tried))
    for release, seen in answer.tried.items():
        outcome = f"skipped: {_shown(seen.skipped)}" if seen.skipped else _shown(seen.setting)
        lines.append(f"    {release:{width}}  {letters.get(release, '-')}  {outcome}")
    if answer.not_compared:
        lines += ["", f"Not compared, as an end cannot run them: {', '.join(answer.not_compared)}"]
    lines += ["", f"Found by ampsuite {__version__} on {platform.system()} {platform.machine()}:"]
    return "\n".join([*lines, f"    {_shown(command)}"])


def as_json(answer: Answer) -> str:
    """`before` and `after` are of the last change, which brought the newer end's behaviour."""
    last = answer.boundaries[-1] if answer.boundaries else None
    letters = _letters(answer)
    data = {
        "subject": answer.subject,
        "before": last and last.before,
        "after": last and last.after,
        "skipped": last.skipped if last else [],
        "changes": [vars(boundary) for boundary in answer.boundaries],
        "third_behaviour": _with_third_behaviour(answer),
        "tried": [
            {
                "release": release,
                "behaviour": letters.get(release),
                "signatures": {name: redact(text) for name, text in seen.signatures.items()},
                "skipped": redact(seen.skipped) or None,
            }
            for release, seen in answer.tried.items()
        ],
        "untried": answer.untried,
        "not_compared": answer.not_compared,
    }
    return json.dumps(data, indent=2)


def _conclusion(answer: Answer) -> Iterator[str]:
    subject = one_line(answer.subject)
    if not answer.boundaries:
        yield f"{subject} behaves the same on torch {answer.first} and {answer.last}:"
        for name in answer.tried[answer.last].signatures:
            text = _shown(answer.tried[answer.last].texts[name])
            yield f"    {name}: {text}" if name else f"    {text}"
        if answer.untried:
            yield "A bug may have appeared and been fixed between them; --all runs every release."
    for number, boundary in enumerate(answer.boundaries):
        if number:
            yield ""
        yield f"{subject} changed between torch {boundary.before} and {boundary.after}:"
        yield from _difference(answer, boundary)
        if boundary.skipped:
            suspects = ", ".join(boundary.skipped)
            yield f"{suspects} could not be tested, so the change may lie there."
    if third := _with_third_behaviour(answer):
        yield ""
        yield f"A third behaviour, unlike either end's, shows on {', '.join(third)}."


def _difference(answer: Answer, boundary: Boundary) -> Iterator[str]:
    before, after = answer.tried[boundary.before], answer.tried[boundary.after]
    width = max(len(boundary.before), len(boundary.after)) + 1
    for name, signature in before.signatures.items():
        if signature != after.signatures[name]:
            if name:
                yield f"  {name}"
            yield f"    {boundary.before + ':':{width}} {_shown(before.texts[name])}"
            yield f"    {boundary.after + ':':{width}} {_shown(after.texts[name])}"


def _letters(answer: Answer) -> dict[str, str]:
    """A letter for each release that ran. Releases that behave alike share one."""
    behaviours = {
        release: tuple(seen.signatures.values())
        for release, seen in answer.tried.items()
        if not seen.skipped
    }
    distinct = list(dict.fromkeys(behaviours.values()))
    return {release: chr(ord("A") + distinct.index(each)) for release, each in behaviours.items()}


def _with_third_behaviour(answer: Answer) -> list[str]:
    """The releases that behave like neither end."""
    letters = _letters(answer)
    ends = (letters[answer.first], letters[answer.last])
    return [release for release, letter in letters.items() if letter not in ends]


def _shown(text: str) -> str:
    return one_line(redact(text), 500)
