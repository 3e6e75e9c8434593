"""Works out the parts of an expression that are known before the script runs."""

import ast
import operator
from collections.abc import Callable
from typing import Any

from ampsuite.runner.scripts.flatten.nodes import MARK, UNKNOWN, constant, dotted, is_harmless

_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Is: lambda a, b: type(a) is type(b) and a == b,
    ast.IsNot: lambda a, b: type(a) is not type(b) or a != b,
}


def truth(node: ast.expr) -> bool | None:
    value = constant(node)
    return None if value is UNKNOWN else bool(value)


def entries(node: ast.expr) -> dict[Any, ast.expr] | None:
    """Of a dictionary that is written out, with constant keys."""
    if not isinstance(node, ast.Dict):
        return None
    keys = [key.value for key in node.keys if isinstance(key, ast.Constant)]
    return dict(zip(keys, node.values, strict=True)) if len(keys) == len(node.keys) else None


def spliced(elements: list[ast.expr]) -> list[ast.expr]:
    """`*(a, b)` becomes `a, b`."""
    found: list[ast.expr] = []
    for each in elements:
        inside = each.value if isinstance(each, ast.Starred) else None
        match inside:
            case ast.GeneratorExp(one, [ast.comprehension(ast.Name(name), times, [])]):
                if name.startswith(f"_{MARK}") and ast.unparse(times) == "range(1)":
                    inside = ast.Tuple([one], ast.Load())
        found += inside.elts if isinstance(inside, ast.Tuple | ast.List) else [each]
    return found


def spliced_keywords(keywords: list[ast.keyword]) -> list[ast.keyword]:
    found = []
    for each in keywords:
        inside = None if each.arg else entries(each.value)
        found += [each] if inside is None else [ast.keyword(*item) for item in inside.items()]
    return found


def fold(node: ast.expr) -> ast.expr:
    """The node's own children are already folded."""
    match node:
        case ast.Tuple() | ast.List():
            node.elts = spliced(node.elts)
        case ast.UnaryOp(ast.Not(), operand) if truth(operand) is not None:
            return ast.Constant(not truth(operand))
        case ast.BinOp(ast.Constant(int() | float() as a), op, ast.Constant(int() | float() as b)):
            if type(op) in _OPERATORS and b and (isinstance(a * b, int) or b == 1):
                return ast.Constant(_OPERATORS[type(op)](a, b))
        case ast.BinOp(ast.List(elements), ast.Mult(), ast.Constant(bool() as wanted)):
            return ast.List(elements * wanted, ast.Load())
        case ast.Compare(left, [op], [right]):
            return _compared(left, op, right) or node
        case ast.Subscript(container, ast.Constant(key), ast.Load()):
            return item(container, key) or node
        case ast.Slice(upper=ast.Constant(None)):
            node.upper = None
        case ast.FormattedValue(ast.Constant(str() | int() as value), -1, None):
            return ast.Constant(str(value))
        case ast.JoinedStr(parts) if all(isinstance(part, ast.Constant) for part in parts):
            return ast.Constant("".join(map(constant, parts)))
        case ast.Call(ast.Name("getattr"), [owner, ast.Constant(str() as name)]):
            return ast.Attribute(owner, name, ast.Load()) if name.isidentifier() else node
        case ast.Call(ast.Name("float"), [ast.Constant(str() as text)]) if text[:1].isdigit():
            return ast.Constant(float(text))
    return node


def _compared(left: ast.expr, op: ast.cmpop, right: ast.expr) -> ast.expr | None:
    a, b, inside = constant(left), constant(right), entries(right)
    if a is not UNKNOWN and b is not UNKNOWN and type(op) in _OPERATORS:
        return ast.Constant(_OPERATORS[type(op)](a, b))
    if isinstance(left, ast.Name) and left.id == dotted(right) and type(op) in (ast.Is, ast.IsNot):
        return ast.Constant(isinstance(op, ast.Is))
    if a is not UNKNOWN and inside is not None and isinstance(op, ast.In):
        return ast.Constant(a in inside)
    return None


def item(container: ast.expr, key: Any) -> ast.expr | None:
    items = entries(container) or {}
    if isinstance(container, ast.Tuple) and not any(
        isinstance(each, ast.Starred) for each in container.elts
    ):
        items = dict(enumerate(container.elts))
    others = (value for name, value in items.items() if name != key)
    return (
        items.get(key) if all(isinstance(o, ast.Lambda) or is_harmless(o) for o in others) else None
    )


def does_nothing(context: ast.expr) -> bool:
    return isinstance(context, ast.Call) and dotted(context.func) == "contextlib.nullcontext"
