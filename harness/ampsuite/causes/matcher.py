"""Finds the catalogue's symptoms and clues in a text, and ranks the causes that they point to.

Case, punctuation and line breaks are dropped on both sides, so `"train_loss": "nan"` and
`Loss = NaN` both hold the phrase "loss nan". The site's search box runs the same steps over the
data from `for_browser`, so the regular expressions keep to what Python and JavaScript read alike.
"""

import functools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar

from ampsuite.causes import CAUSES, recorded
from ampsuite.causes.model import ERROR, Clue, LogSymptom

Sign = TypeVar("Sign", LogSymptom, Clue)

# Each clue adds this many times a cause's score: enough to lift a fifth choice over a first. A clue
# against a cause divides its score as much.
CLUE_GAIN = 2
CANNOT_TELL = (
    "This text cannot tell the causes apart, because they all look alike in a log. Run "
    "`ampsuite doctor train.py`, which watches the run and names the cause and its line."
)

_TORCH_FOLDERS = "(?:_?tensor|autograd|utils|nn|distributed)"
_NAME_GOES_ON = r"[\w/.-]{0,30}"
_IS = r"""["']?[ ?|]*[=:?|][ ?|]*(?:["']|tensor\()?-?"""
_NAN, _INF = r"[Nn][Aa][Nn]\b", r"[Ii]nf(?:inity)?\b"

# (pattern, replacement), applied in order to text whose non-ASCII characters have become "?".
NOISE = (
    (r"\x00", ""),  # UTF-16 appended to a UTF-8 log
    (r"\x1b\[[0-9;?]*[A-Za-z]", ""),
    # torch's own autograd functions, such as its checkpoint, must not pass for a user's.
    (rf'torch[/\\]{_TORCH_FOLDERS}[^"\s]{{0,80}}", (?:line \d+, )?in backward', '" in torch'),
    (r"CheckpointFunction\.backward", "torch"),
    # Any other `backward` that is the last frame was called by autograd, even if that was cut off.
    (r"in backward(?=\r?\n(?:  +[^F ][^\n]*\n){0,3}\w+Error)", "in apply in backward"),
    # A folder's or a file's name is chance, such as "lora". A frame of torch's own is evidence.
    (r"/torch/(?=nn/|_dynamo/|_functorch/|_inductor/)", " "),
    (r'File "[^"\s]*', ""),
    (r"/(?<![\w/]/)[\w./@+-]+", ""),
    (r"\\(?:u\d{3}b|x\db|\d{3}|[nrt])", " "),  # escapes, as in a notebook file or a JSON log
    (r"\[[0-9;]+m", ""),  # a colour code that lost its escape character on the clipboard
    (r"\[(?:rank|default)\d+\]:", " "),
    (r"\d(?:\.\d{1,20})?e-\d+", "tiny"),  # one word for any number like 6.1e-05
    # Masks hold -inf on purpose, so among a printed tensor's values it is not a sign of overflow.
    (r"-inf(?=,\s{1,12}(?:-?\d|-?inf|nan|\.\.\.)|\](?:[,\]]))", "masked"),
    # However a loss is named, as in `trainLoss=nan` or `train_loss_step=nan.0`, it is "loss".
    (rf"Loss(?={_NAME_GOES_ON}{_IS}(?:{_NAN}|{_INF}))", " loss"),
    (rf"loss(?![_/.-]?[Ss]cal){_NAME_GOES_ON}(?={_IS}{_NAN})", " loss"),
    (rf"loss[_/.-]?(?:[Ss]tep|[Ee]poch|[Mm]ean|[Tt]rain|[Vv]al)(?={_IS}{_INF})", "loss"),
    # Notebooks and rich print the source around each frame, with messages that were not raised.
    (r"""\n[ ?|]*\d+ [ ?|]+(?:raise \w+\(|assert [^\n]{0,200}, )?f?"[^\n]*""", "\n"),
)

# Healthy logs say these, and each contains the phrase of a symptom.
HARMLESS = (
    r" (?:best|min|lowest|previous|prev)(?: [a-z]+){0,2} loss (?:is |of |tensor )?inf(?= )"
    r"| (?:min|minimum|threshold) loss scale (?:to )?(?:0|tiny)(?= )"
    r"| loss (?:nan|inf) (?:count|check|checks|guard|false|true|none|steps)(?= )"
    r"| (?:no|without|on|skip|check|if|ignore) (?:nan|inf|non finite) (?:loss|losses)(?= )"
    # This NaN is the value before, as in "grad_norm nan, loss 2.3".
    r"|(?<= nan) loss(?= (?:[0-9]+ [0-9]|tiny|scal))"
    # Neither operand of this mismatch has 16 bits.
    r"| same dtype but got (?:float (?:and )?)?(?:double|long|int|byte|char|bool)"
    r"(?= (?!(?:and |int |c10 )*(?:half|bfloat16) ))"
)

_FP16 = ("fp16", "float16", "half", "halftensor", "kfloat16", "complexhalf", "gothalf")
_BF16 = (
    "bf16",
    "bfloat16",
    "bfloat16tensor",
    "bfloat16type",
    "cpubfloat16type",
    "cudabfloat16type",
    "gotbfloat16",
)
_SPELLINGS = {
    "<fp16>": _FP16,
    "<bf16>": _BF16,
    "<16bit>": ("16bit", *_FP16, *_BF16),
    "<fp32>": ("fp32", "float32", "float", "floattensor"),
    "<amp>": (
        "amp",
        "autocast",
        "apex",
        "mixed precision",
        "half precision",
        *_FP16[:2],
        *_BF16[:2],
    ),
    "<exception>": (
        "exception",
        *(f"{kind}error" for kind in ("runtime", "type", "value", "assertion", "notimplemented")),
    ),
}
_NAMESPACE = "(?:(?:torch|cuda|c10|at) ){0,3}"  # as in `c10::Half` and `torch.cuda.HalfTensor`
_PRINTED = "(?:[0-9]+e?|tiny|inf|nan|masked|device|cuda|mps)"  # a word of a tensor's repr
_LINKING = (
    "(?:is|are|was|were|be|becomes?|became|becoming|go|goes|going|went|turns?|turned|turning|gets?"
    "|got|getting|stays?|to|into|of|values?|always|all|suddenly)"
)
WILDCARDS = {
    "<becomes>": f"{_LINKING}(?: {_LINKING}){{0,3}}",
    "<0>": "[0-9]+",
    "<inf>": f"(?=(?:{_PRINTED} ){{0,3000}}inf ){_PRINTED}(?: {_PRINTED}){{0,3000}}",
    **{name: f"{_NAMESPACE}(?:{'|'.join(each)})" for name, each in _SPELLINGS.items()},
}

_NOISE = [(re.compile(pattern.encode()), new.encode()) for pattern, new in NOISE]
_HARMLESS = re.compile(HARMLESS)
_LOWER = bytes(ord(chr(i).lower()) if i < 128 and chr(i).isalnum() else 32 for i in range(256))
_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
_GAP = 12  # words
_LONG = 5  # words; a phrase this long is still found when a terminal wraps it inside a word


def words(text: str) -> str:
    """The text's words in lower case, with one space around each."""
    joined = b" ".join(_split(text.encode("ascii", "replace"))).decode()
    return _HARMLESS.sub("", f" {joined} ")


def vocabulary(text: str) -> set[bytes]:
    """The distinct words, every digit read as 0. Quick on logs, whose lines then repeat."""
    lines = dict.fromkeys(text.encode("ascii", "replace").translate(_ZEROS, b"\0").splitlines())
    return set(_split(b"\n".join(lines)))


def _split(text: bytes) -> list[bytes]:
    for pattern, replacement in _NOISE:
        text = pattern.sub(replacement, text)
    return text.translate(_LOWER).split()


@dataclass(frozen=True)
class Phrase:
    source: str  # a regular expression with wildcards, to be searched in `words(text)`
    needs: tuple[frozenset[bytes], ...]  # a word out of each
    may_lack: int

    @functools.cached_property
    def pattern(self) -> re.Pattern[str]:
        return re.compile(re.sub(r"<\w+>", lambda name: WILDCARDS[name[0]], self.source))

    def possible_in(self, known: set[bytes]) -> bool:
        """A cheap test on `vocabulary(text)` that every matching text passes."""
        return sum(map(known.isdisjoint, self.needs)) <= self.may_lack


@functools.cache
def phrase(text: str) -> Phrase:
    """`text` is written as it is printed, with ` * ` for a gap of up to twelve words.

    `<0>` stands for any whole number, `<becomes>` for linking words such as "is" or "turns into",
    `<inf>` for a tensor's printed values with an inf among them, and a name in `_SPELLINGS` for
    any of its spellings.
    """
    parts = [re.findall(r"<\w+>|[a-z0-9]+", part) for part in text.lower().split("*")]
    wrapped = [len(part) >= _LONG for part in parts]
    starred = "*".join(
        (" " + " ?".join(re.findall(r"<\w+>|.", "".join(part))))
        if long
        else "".join(f" {word}" for word in part)
        for part, long in zip(parts, wrapped, strict=True)
    )
    # Gaps in a row are one longer gap, or a search would try every way to share the words out.
    source = re.sub(r"\*+", lambda stars: f"(?: [a-z0-9]+){{0,{_GAP * len(stars[0])}}}", starred)
    needs = tuple(
        frozenset(
            each.split()[0].encode().translate(_ZEROS)
            for each in _SPELLINGS.get(word, [word.strip("<>")])
        )
        for part in parts
        for word in part
        if word not in ("<0>", "<becomes>")
    )
    return Phrase(source + " ", needs, sum(wrapped))


def _index_symptoms() -> tuple[LogSymptom, ...]:
    """Every symptom, strongest first, with the causes that list it filled in."""
    places: dict[LogSymptom, dict[str, float]] = {}
    for cause in CAUSES.values():
        for symptom, place in cause.symptoms.items():
            places.setdefault(symptom, {})[cause.id] = place
    return tuple(
        replace(symptom, causes=tuple(sorted(place, key=place.__getitem__)))
        for symptom, place in sorted(places.items(), key=lambda item: -item[0].weight)
    )


def _index_clues() -> tuple[Clue, ...]:
    """Every clue, with the causes that it speaks for and against filled in."""
    causes = CAUSES.values()
    signs = (sign for cause in causes for each in cause.situations.values() for sign in each.signs)
    named = (clue for cause in causes for clue in (*cause.clues, *cause.unlikely_with))
    return tuple(
        replace(
            clue,
            causes=tuple(each.id for each in causes if clue in each.clues),
            against=tuple(each.id for each in causes if clue in each.unlikely_with),
        )
        for clue in dict.fromkeys([*named, *signs])
        if isinstance(clue, Clue)
    )


SYMPTOMS, CLUES = _index_symptoms(), _index_clues()


def find(signs: Iterable[Sign], text: str) -> dict[Sign, list[re.Pattern[str]]]:
    """The symptoms or clues that are in the text, each with the patterns that matched."""
    known = vocabulary(text)
    possible = [
        (sign, each.pattern)
        for sign in signs
        for each in map(phrase, sign.phrases)
        if each.possible_in(known)
    ]
    bare = words(text) if possible else ""
    found: dict[Sign, list[re.Pattern[str]]] = {}
    for sign, pattern in possible:
        if pattern.search(bare):
            found.setdefault(sign, []).append(pattern)
    return found


def rank(
    kind: Literal["causes", "cases"], symptoms: Sequence[LogSymptom], clues: Sequence[Clue]
) -> list[str]:
    """The ids of the causes or cases that these symptoms point to, likeliest first."""
    points: dict[str, float] = {}
    for symptom in symptoms:
        for name, score in _scores(symptom, getattr(symptom, kind)).items():
            points[name] = points.get(name, 0) + score
    for name in points:
        pro = sum(clue.weight for clue in clues if name in getattr(clue, kind))
        contra = sum(clue.weight for clue in clues if name in clue.against)
        points[name] *= (1 + CLUE_GAIN * pro) / (1 + CLUE_GAIN * contra)
    return sorted(points, key=points.__getitem__, reverse=True)


def is_a_guess(cause: str, symptoms: Sequence[LogSymptom], clues: Sequence[Clue]) -> bool:
    """Whether nothing but ambiguous symptoms, such as a NaN loss, points to this cause."""
    has_clue = any(cause in clue.causes for clue in clues)
    return not has_clue and all(each.ambiguous for each in symptoms if cause in each.causes)


def _scores(symptom: LogSymptom, names: tuple[str, ...]) -> dict[str, int]:
    """Points for a symptom's causes or cases. Whole numbers add up alike in every language."""
    return {name: round(symptom.weight * 0.8**place) for place, name in enumerate(names)}


def for_browser() -> dict[str, Any]:
    """All that the site's search box needs to match and rank as this module does."""

    def patterns(sign: LogSymptom | Clue) -> list[str]:
        return [phrase(text).source for text in sign.phrases]

    return {
        "noise": NOISE,
        "harmless": HARMLESS,
        "wildcards": WILDCARDS,
        "clueGain": CLUE_GAIN,
        "cannotTell": CANNOT_TELL,
        "symptoms": [
            {
                "title": symptom.title,
                "note": symptom.note,
                "patterns": patterns(symptom),
                "vague": symptom.vague,
                "ambiguous": symptom.ambiguous,
                "isError": symptom.weight >= ERROR,
                "causes": _scores(symptom, symptom.causes),
                "cases": _scores(symptom, symptom.cases),
            }
            for symptom in SYMPTOMS
        ],
        "clues": [
            {
                "title": clue.title,
                "patterns": patterns(clue),
                "weight": clue.weight,
                "causes": clue.causes,
                "cases": clue.cases,
                "against": clue.against,
            }
            for clue in CLUES
        ],
        "situations": {
            cause.id: [
                {**vars(each), "signs": [sign.title for sign in each.signs]}
                for each in cause.situations.values()
            ]
            for cause in CAUSES.values()
            if cause.situations
        },
        "bugs": recorded.digest()["bugs"],
    }
