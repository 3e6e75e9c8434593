"""Text as bare words, and the phrases that are looked for in them.

Case, punctuation and line breaks are dropped on both sides, so `"train_loss": "nan"` and
`Loss = NaN` both hold the phrase "loss nan". The regular expressions here are also run by the
report's search box, so they keep to what Python and JavaScript read alike.
"""

import functools
import re
from dataclasses import dataclass

_NAME_GOES_ON = r"[\w/.-]{0,30}"
_IS = r"""["']?[ ?|]*[=:?|][ ?|]*(?:["']|tensor\()?-?"""
_NAN, _INF = r"[Nn][Aa][Nn]\b", r"[Ii]nf(?:inity)?\b"

# (pattern, replacement), applied in order to text whose non-ASCII characters have become "?".
NOISE = (
    (r"\x00", ""),  # UTF-16 appended to a UTF-8 log
    (r"\x1b\[[0-9;?]*[A-Za-z]", ""),
    # A folder's or a file's name is chance, such as "lora". A frame of torch's own is evidence.
    (r"/torch/(?=nn/|_dynamo/|_functorch/|_inductor/)", " "),
    (r'File "[^"\s]*', ""),
    (r"/(?<![\w/]/)[\w./@+-]+", ""),
    (r"\\(?:u\d{3}b|x\db|\d{3}|[nrt])", " "),  # escapes, as in a notebook file or a JSON log
    (r"\[[0-9;]+m", ""),  # a colour code that lost its escape character on the clipboard
    (r"\[(?:rank|default)\d+\]:", " "),
    (r"\d(?:\.\d{1,20})?e-\d+", "tiny"),  # one word for any number like 6.1e-05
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
WILDCARDS = {
    "<0>": "[0-9]+",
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

    `<0>` stands for any whole number, and a name in `_SPELLINGS` for any of its spellings.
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
            each.split()[0].encode().translate(_ZEROS) for each in _SPELLINGS.get(word, [word])
        )
        for part in parts
        for word in part
        if word != "<0>"
    )
    return Phrase(source + " ", needs, sum(wrapped))
