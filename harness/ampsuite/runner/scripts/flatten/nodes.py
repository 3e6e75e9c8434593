"""Small questions about a script's syntax tree."""

import ast
import re
from typing import Any

from ampsuite.runner.scripts.flatten.source import walk

# Every variable has an id of its own, NAME·NUMBER, until `naming` gives it a name.
MARK = "·"
UNKNOWN: Any = object()

# Calls that draw no random number and change nothing, so they may move, or go if nobody looks.
_HARMLESS = re.compile(
    r"islice|cycle|zip|len|range|torch\.(optim\.\w+|linspace|Generator|(is|get)_autocast_\w+)"
    r"|.*\.(GradScaler|to|split|parameters|unsqueeze|manual_seed|state_dict|float)"
)
DTYPE = re.compile(r"torch\.(b?float|u?int|complex)\d+")


class Remark(ast.stmt):
    """A comment on a line of its own."""

    _fields = ()

    def __init__(self, text: str) -> None:
        self.text = text


def load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def store(name: str) -> ast.Name:
    return ast.Name(name, ast.Store())


def base_name(variable: str) -> str:
    return variable.partition(MARK)[0]


def dotted(node: ast.expr) -> str:
    """`a.b.c`, with `?` for a start that is no name."""
    if isinstance(node, ast.Attribute):
        return f"{dotted(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else "?"


def constant(node: ast.expr) -> Any:
    """Its value, or UNKNOWN. A dtype stands as its name."""
    if isinstance(node, ast.Constant):
        return node.value
    return dotted(node) if DTYPE.fullmatch(dotted(node)) else UNKNOWN


def is_harmless_call(node: ast.Call) -> bool:
    seeded = any(keyword.arg == "generator" for keyword in node.keywords)
    name = dotted(node.func)
    return name != "torch.manual_seed" and (seeded or bool(_HARMLESS.fullmatch(name)))


def is_harmless(node: ast.expr) -> bool:
    return all(is_harmless_call(each) for each in walk(node) if isinstance(each, ast.Call))


def is_literal(node: ast.expr) -> bool:
    """Immutable, and the same wherever it is written: `2.0**16`, `(4, 4)`, `torch.float16`."""
    match node:
        case ast.Constant():
            return True
        case ast.UnaryOp(operand=operand):
            return is_literal(operand)
        case ast.BinOp(left, _, right):
            return is_literal(left) and is_literal(right)
        case ast.Tuple(elements):
            return all(map(is_literal, elements))
    name = dotted(node)
    return MARK not in name and "?" not in name


def is_path(node: ast.expr) -> bool:
    """`model[0].weight`: cheap, and without effect."""
    match node:
        case ast.Attribute(value):
            return is_path(value)
        case ast.Subscript(value, index):
            return is_path(value) and (is_literal(index) or is_path(index))
    return isinstance(node, ast.Name)
