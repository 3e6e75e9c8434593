"""Finds and masks credentials in text.

One is recognised by its place in a URL, by a well-known format, by the secret-like name that it is
given to, or because its value is known. Machine learning uses "token" and "key" for other things,
so many of the patterns here exist to leave torch's own messages alone.
"""

import functools
import os
import re
from collections.abc import Callable, Iterable
from urllib.parse import quote

MASK = "<secret>"
_SHORTEST_VALUE = 6  # a shorter one would be found inside ordinary words and numbers
_KNOWN_BY_ITS_START = 16  # characters: a message may have been cut in the middle of a secret

_FORMATS = re.compile(
    r"-----BEGIN [A-Z ]*PRIVATE KEY-----[^\"']*?(?:-----END [A-Z ]*PRIVATE KEY-----|(?=[\"'])|\Z)"
    r"|(?<![A-Za-z0-9])(?:"
    r"(?:hf|api_org|npm|gsk|r8|[sr]k_live)_[A-Za-z0-9]{16,}"  # Hugging Face, npm, Groq, Stripe
    r"|(?:gh[pousr]|github_pat|wandb_v1|dckr_pat)_\w{16,}"
    r"|(?:gl(?:pat|dt|rt|cbt)|xox[a-z]|nvapi|sk)-(?=[\w-]{0,200}[A-Z\d])[\w-]{16,}"  # GitLab, Slack
    r"|(?:pypi-Ag|AIza|ya29\.|AKCp|cmVmdGtu)[\w-]{16,}"  # PyPI, Google, Artifactory
    r"|A[KS]IA[A-Z0-9]{16}|dapi[0-9a-f]{32}"  # AWS, Databricks
    r"|eyJ[\w-]{8,}\.[\w.-]{8,}"  # a JSON web token
    r")|(?<=[Bb]earer )(?![a-z]{1,12}\b)[\w.~+/=-]{8,}"
)

_NOT_A_TOKENIZERS = "".join(
    f"(?<!{word}_)" for word in ("pad", "eos", "bos", "unk", "sep", "cls", "mask", "start", "end")
)
# The end of a name. A plain `key` is attention's, and `tokens` are a language model's.
_NAME = (
    r"(?:(?i:(?:secret|passw(?:or)?d|passphrase|credential)[\w-]{0,30}"
    rf"|{_NOT_A_TOKENIZERS}token|authorization|cookie|[_-](?:auth|pwd)"
    r"|(?:api|access|account|auth|client|encryption|license|private|signing|wandb)[_-]?key(?:_id)?)"
    r"|_(?:KEY|PASS|PAT)|TOKEN_[A-Z\d_]{1,30}(?<!_ID)(?<!_IDS))"
)
_STRING = (
    r"(?P<quote>(?P<triple>\"{3}|'{3})|\\?[\"'])"
    r"(?P<value>(?(triple)(?s:.)|.){0,8000}?)(?<!\\)(?P=quote)"
)
_OPTION = rf"--[\w-]{{0,30}}{_NAME}"
# NAME = "v", NAME: str = "v", {"NAME": "v"}, environ["NAME"] = "v", getenv("NAME", "v"), --name "v"
_QUOTED = re.compile(
    rf"""(?:{_NAME}(?:(?:\\?["']\]?)?[ \t]*(?::[\w\[\] |]{{1,30}}=|[:=])|(?<=[A-Z])["'],)"""
    rf"""|{_OPTION}(?: |["'],))[ \t]*(?:\(\s*)?[bfru]{{0,2}}"""
    rf"""(?!["'](?:[\s),+]|\.\w+\()){_STRING}"""  # not the end of a string, as in "token: " + name
)
_UNQUOTED = re.compile(
    rf"(?:{_NAME}[ \t]*[:=][ \t]*(?:(?:Basic|Bearer|[Tt]oken) )?|{_OPTION} )"
    r"""(?![=:{$<(\[-]|\w+ <)(?P<value>[^\s"'\\]*[^\s"'\\,;.)}\]])"""
)
_NO_SECRET = re.compile(
    r"None|True|False|null|true|false|.{0,2}|-?\d+\.\d+(e-?\d+)?|\{[^{}]*\}|<[^<>]*>"
)
# As in "size mismatch for class_token: copying a param", or a token that a model chose.
_OF_A_MODELS_TOKEN = re.compile(r"\w*token(: [a-z]{1,12}|\W+(\d{1,6}|(torch\.|tensor\().*))")
_STRING_OR_COMMENT = re.compile(rf"#.*|{_STRING}")

_USER = re.compile(r"(?<=://)(?:[^/\s]+|[^/\s:@]+:(?!\d+/)[^\s@]{1,200})@")
_URL = re.compile(r"""(?P<site>(?<=://)[^\s/?#"'<>]+)(?P<value>/[^\s?#"'<>)`\\]*)""")
_QUERY = re.compile(r"""(?:(?<=[\w/>])\?(?=[\w%.-]+=)|(?<=/)\?)(?P<value>[^\s#"'<>)`\\]+)""")
_PLAIN_PARAMETER = re.compile(r"(highlight|labels|template|tab|title)=.*|(id|page|p|v)=\d{1,9}|")
# Their paths hold commits and models' names, which look like tokens, and never a token.
_PUBLIC_SITE = re.compile(
    r"([\w-]+\.)*((pytorch|python|numpy|arxiv)\.org|(github|nvidia|stackoverflow)\.com"
    r"|(github|readthedocs)\.io|huggingface\.co)"
)
_WORD = re.compile(r"(?!(?i:token|secret)$)([A-Z]?[a-z]{0,11}|[A-Z]{1,5})\d{0,4}|\d{1,10}")
_OF_ANY_INDEX = re.compile(r"|simple|whl|nightly|cpu|cu\d+|torch(vision|audio)?|.*\.whl")


def without_credentials(text: str, secrets: Iterable[str] = (), *, is_code: bool = False) -> str:
    """Masks credentials, and each of `secrets` wherever it occurs. Code stays valid code."""
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, MASK).replace(quote(secret, safe=""), MASK)
        if len(secret) > _KNOWN_BY_ITS_START and ":" not in secret[:_KNOWN_BY_ITS_START]:
            text = re.sub(rf"{re.escape(secret[:_KNOWN_BY_ITS_START])}[\w+/=-]*", MASK, text)
    text = _URL.sub(_without_random_segments, _USER.sub("", text))
    text = _QUOTED.sub(_without_value, _FORMATS.sub(MASK, _QUERY.sub(_without_parameters, text)))
    if is_code:  # where a value without quotes is a variable
        return in_strings_and_comments(text, functools.partial(_UNQUOTED.sub, _without_value))
    return _UNQUOTED.sub(_without_value, text)


def in_strings_and_comments(code: str, change: Callable[[str], str]) -> str:
    """Applies `change` to each string literal and comment of Python code."""
    return _STRING_OR_COMMENT.sub(lambda part: change(part[0]), code)


def without_index_paths(text: str) -> str:
    """For an installer's messages. Any part of a private index's address may be its token."""
    return without_credentials(_URL.sub(lambda url: _keeping(url, _OF_ANY_INDEX.fullmatch), text))


@functools.lru_cache(maxsize=8192)
def is_secret(name: str, value: str) -> bool:
    """Whether a variable or a note of this name and value looks like a credential."""
    return bool(re.search(f"{_NAME}$", name) and _searchable([value]))


def secrets_in_environment() -> frozenset[str]:
    return _searchable(value for name, value in os.environ.items() if is_secret(name, value))


def secrets_in_code(source: str) -> frozenset[str]:
    """The strings that Python source assigns to secret-like names."""
    return _searchable(each["value"] for each in _QUOTED.finditer(source))


def _searchable(values: Iterable[str]) -> frozenset[str]:
    """The values that are distinctive enough to be masked wherever they occur."""
    long = (each.strip() for each in values if len(each.strip()) >= _SHORTEST_VALUE)
    return frozenset(each for each in long if each not in MASK and not _NO_SECRET.fullmatch(each))


def _with_value(match: re.Match[str], value: str) -> str:
    start, end = match.span("value")
    return match.string[match.start() : start] + value + match.string[end : match.end()]


def _without_value(match: re.Match[str]) -> str:
    is_plain = _NO_SECRET.fullmatch(match["value"]) or _OF_A_MODELS_TOKEN.fullmatch(match[0])
    return match[0] if is_plain or MASK in match["value"] else _with_value(match, MASK)


def _without_parameters(query: re.Match[str]) -> str:
    def masked(parameter: str) -> str:
        name, equals, value = parameter.partition("=")
        if _PLAIN_PARAMETER.fullmatch(parameter) or (equals and not value):
            return parameter
        return f"{name}={MASK}" if equals else MASK

    return _with_value(query, "&".join(map(masked, query["value"].split("&"))))


def _without_random_segments(url: re.Match[str]) -> str:
    def is_words(segment: str) -> bool:
        return all(map(_WORD.fullmatch, re.split(r"%2[0B]|[\W_]", segment)))

    return url[0] if _PUBLIC_SITE.fullmatch(url["site"]) else _keeping(url, is_words)


def _keeping(url: re.Match[str], is_plain: Callable[[str], object]) -> str:
    """The URL with each segment of its path masked, unless `is_plain` accepts it."""
    return _with_value(url, "/".join(s if is_plain(s) else MASK for s in url["value"].split("/")))
