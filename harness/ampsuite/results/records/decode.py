"""Checks parsed JSON against a dataclass's annotations, and builds the dataclass.

Records are also read in environments under test, where a validation library would be one more
package to install beside each torch.
"""

import dataclasses
import functools
import math
import types
import typing
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")
Decoder = Callable[[Any], Any]


class ShapeError(ValueError):
    """The data does not have the annotated shape."""


def decode(kind: type[T], data: Any) -> T:
    """Keys that `kind` does not know are ignored, so a later release may add some."""
    built: T = _decoder(typing.cast(Any, kind))(data)
    return built


def _require(value: Any, kind: type, name: str) -> Any:
    if type(value) is not kind:
        raise ShapeError(f"expected {name}, found {value!r:.40}")
    return value


def _number(value: Any) -> float:
    if type(value) is int and abs(value) < 2**1023:
        return float(value)
    if not math.isfinite(_require(value, float, "a number")):
        raise ShapeError(f"expected a finite number, found {value}")
    return float(value)


def _numbers(item: Decoder, values: Any) -> list[Any]:
    """Curves hold most of a record's values, so the usual list is checked as a whole."""
    if set(map(type, _require(values, list, "a list"))) <= {float} and math.isfinite(sum(values)):
        return list(values)
    return [item(each) for each in values]


def _text(value: Any) -> str:
    text: str = _require(value, str, "text")
    # JSON can spell half a surrogate pair, which no file or terminal accepts.
    return text if text.isascii() else text.encode(errors="replace").decode()


def _choice(choices: tuple[str, ...], value: Any) -> Any:
    if value not in choices:
        raise ShapeError(f"expected one of {', '.join(choices)}, found {value!r:.40}")
    return value


@functools.cache
def _decoder(kind: Any) -> Decoder:
    """Builds the function for one annotation, once, since a history has thousands of results."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is typing.Literal:
        return functools.partial(_choice, arguments)
    if origin in (typing.Union, types.UnionType):
        present = _decoder(arguments[0])
        return lambda value: None if value is None else present(value)
    if origin is list:
        item = _decoder(arguments[0])
        if arguments[0] in (float, float | None):
            return functools.partial(_numbers, item)
        return lambda value: [item(each) for each in _require(value, list, "a list")]
    if origin is dict:
        entry = _decoder(arguments[1])
        return lambda value: {
            _text(key): entry(each) for key, each in _require(value, dict, "an object").items()
        }
    if dataclasses.is_dataclass(kind):
        return _dataclass_decoder(kind)
    return {str: _text, float: _number}.get(kind) or (
        lambda value: _require(value, kind, kind.__name__)
    )


def _dataclass_decoder(kind: Any) -> Decoder:
    decoders = {name: _decoder(hint) for name, hint in typing.get_type_hints(kind).items()}
    required = [
        field.name
        for field in dataclasses.fields(kind)
        if field.default is field.default_factory is dataclasses.MISSING  # type: ignore[comparison-overlap]
    ]

    def build(value: Any) -> Any:
        values = {}
        for name, each in _require(value, dict, "an object").items():
            if name in decoders:
                try:
                    values[name] = decoders[name](each)
                except ShapeError as error:
                    raise ShapeError(f"{name}: {error}") from None
        for name in required:
            if name not in values:
                raise ShapeError(f"{name!r} is missing")
        return kind(**values)

    return build
