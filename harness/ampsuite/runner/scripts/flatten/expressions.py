"""An expression on one line, spelt as ruff spells it."""

import ast
import json
import re
from collections.abc import Sequence

from ampsuite.runner.scripts.flatten.source import CannotFlattenError, Comprehension

# How tightly each kind binds.
LAMBDA, CHOICE, OR, AND, NOT, COMPARISON, BITS, SIGN, POWER, ATOM = 0, 1, 2, 3, 4, 5, 6, 12, 13, 14
_OPERATORS: dict[type, tuple[str, int]] = {
    ast.Or: ("or", OR),
    ast.And: ("and", AND),
    ast.Not: ("not ", NOT),
    ast.BitOr: ("|", 6),
    ast.BitXor: ("^", 7),
    ast.BitAnd: ("&", 8),
    ast.LShift: ("<<", 9),
    ast.RShift: (">>", 9),
    ast.Add: ("+", 10),
    ast.Sub: ("-", 10),
    ast.Mult: ("*", 11),
    ast.MatMult: ("@", 11),
    ast.Div: ("/", 11),
    ast.FloorDiv: ("//", 11),
    ast.Mod: ("%", 11),
    ast.Pow: ("**", POWER),
    ast.USub: ("-", SIGN),
    ast.UAdd: ("+", SIGN),
    ast.Invert: ("~", SIGN),
    ast.Eq: ("==", 5),
    ast.NotEq: ("!=", 5),
    ast.Lt: ("<", 5),
    ast.LtE: ("<=", 5),
    ast.Gt: (">", 5),
    ast.GtE: (">=", 5),
    ast.Is: ("is", 5),
    ast.IsNot: ("is not", 5),
    ast.In: ("in", 5),
    ast.NotIn: ("not in", 5),
}
Part = tuple[str, ast.expr, int]  # what comes before it, and how tightly it has to bind


def symbol(op: ast.AST) -> str:
    return _OPERATORS[type(op)][0]


def tightness(node: ast.expr) -> int:
    match node:
        case ast.Lambda() | ast.Yield() | ast.YieldFrom():
            return LAMBDA
        case ast.IfExp():
            return CHOICE
        case ast.BoolOp(op) | ast.BinOp(op=op) | ast.UnaryOp(op):
            return _OPERATORS[type(op)][1]
        case ast.Compare():
            return COMPARISON
        case ast.Constant(int() | float() as number) if number < 0:
            return SIGN
    return ATOM


def operands(node: ast.expr) -> list[Part]:
    """The places at which a long operation is broken."""
    level = tightness(node)
    match node:
        case ast.IfExp(test, body, orelse):
            return [("", body, OR), ("if ", test, OR), ("else ", orelse, LAMBDA)]
        case ast.BoolOp(op, [first, *rest]):
            return [("", first, level + 1), *((f"{symbol(op)} ", v, level + 1) for v in rest)]
        case ast.Compare(left, ops, rest):
            pairs = zip(ops, rest, strict=True)
            return [("", left, BITS), *((f"{symbol(op)} ", v, BITS) for op, v in pairs)]
        case ast.BinOp(left, ast.Pow(), right):
            return [("", left, ATOM), ("** ", right, SIGN)]
        case ast.BinOp(left, op, right):
            before = operands(left) if tightness(left) == level else [("", left, level)]
            return [*before, (f"{symbol(op)} ", right, level + 1)]
    return []


def brackets(node: ast.expr) -> tuple[str, list[Part], str] | None:
    """What opens the node's last bracket, the parts inside it, and what closes it."""
    match node:
        case ast.Call(function, [ast.GeneratorExp() as only], []):
            return f"{_owner(function)}(", _clauses(only), ")"
        case ast.Call(function, args, keywords):
            named = [(f"{k.arg}=" if k.arg else "**", k.value, LAMBDA) for k in keywords]
            return f"{_owner(function)}(", [*_listed(args), *named], ")"
        case ast.List(elements):
            return "[", _listed(elements), "]"
        case ast.Tuple(elements):
            return "(", _listed(elements), ",)" if len(elements) == 1 else ")"
        case ast.Set(elements):
            return "{", _listed(elements), "}"
        case ast.Dict(keys, values):
            pairs = zip(keys, values, strict=True)
            return "{", [(f"{text(k)}: " if k else "**", v, LAMBDA) for k, v in pairs], "}"
        case ast.ListComp():
            return "[", _clauses(node), "]"
        case ast.GeneratorExp():
            return "(", _clauses(node), ")"
        case ast.SetComp() | ast.DictComp():
            return "{", _clauses(node), "}"
    return None


def separator(node: ast.expr) -> str:
    only = node.args[0] if isinstance(node, ast.Call) and len(node.args) == 1 else None
    is_clauses = isinstance(only, ast.GeneratorExp) and not getattr(node, "keywords", None)
    return "" if is_clauses or isinstance(node, Comprehension) else ","


def _listed(elements: Sequence[ast.expr]) -> list[Part]:
    return [("", each, LAMBDA) for each in elements]


def _clauses(node: Comprehension) -> list[Part]:
    parts = [
        (f"{text(node.key)}: ", node.value, CHOICE)
        if isinstance(node, ast.DictComp)
        else ("", node.elt, LAMBDA)
    ]
    for each in node.generators:
        parts.append((f"for {bare(each.target)} in ", each.iter, OR))
        parts += [("if ", test, OR) for test in each.ifs]
    return parts


def joined(parts: list[Part], separator: str = "") -> str:
    return f"{separator} ".join(before + text(node, level) for before, node, level in parts)


def text(node: ast.expr, level: int = LAMBDA) -> str:
    if isinstance(node, ast.Name):
        return node.id
    return f"({_text(node)})" if tightness(node) < level else _text(node)


def bare(node: ast.expr) -> str:
    """A tuple without its brackets."""
    is_tuple = isinstance(node, ast.Tuple) and len(node.elts) > 1
    return text(node)[1:-1] if is_tuple else text(node)


def _text(node: ast.expr) -> str:
    match node:
        case ast.Attribute(value, name):
            return f"{_owner(value)}.{name}"
        case ast.Constant(value):
            return _literal(value)
        case ast.Subscript(value, ast.Tuple([ast.Slice() as only])):
            return f"{_owner(value)}[{text(only)},]"
        case ast.Subscript(value, index):
            return f"{_owner(value)}[{bare(index)}]"
        case ast.Slice():
            return _slice(node)
        case ast.Starred(value):
            return f"*{text(value, BITS)}"
        case ast.UnaryOp(op, operand):
            return symbol(op) + text(
                operand, ATOM if tightness(operand) == POWER else tightness(node)
            )
        case ast.BinOp(left, ast.Pow(), right) if _is_simple(left) and _is_simple(right):
            return f"{text(left, ATOM)}**{text(right, SIGN)}"
        case ast.Lambda(parameters, body):
            return f"lambda {', '.join(signature(parameters))}".strip() + f": {text(body)}"
        case ast.JoinedStr():
            return _formatted(node)
        case ast.Yield(value):
            return f"yield {bare(value)}" if value else "yield"
        case ast.YieldFrom(value):
            return f"yield from {text(value)}"
    if found := brackets(node):
        return found[0] + joined(found[1], separator(node)) + found[2]
    if parts := operands(node):
        return joined(parts)
    raise CannotFlattenError(f"the use of {type(node).__name__}")


def _owner(node: ast.expr) -> str:
    is_number = isinstance(node, ast.Constant) and isinstance(node.value, int | float)
    return text(node, ATOM + is_number)


def _is_simple(node: ast.expr) -> bool:
    if isinstance(node, ast.UnaryOp | ast.Attribute):
        return _is_simple(node.operand if isinstance(node, ast.UnaryOp) else node.value)
    return isinstance(node, ast.Name | ast.Constant)


def _slice(node: ast.Slice) -> str:
    bounds = [node.lower, node.upper, *filter(None, [node.step])]
    plain = all(
        isinstance(getattr(b, "operand", b), ast.Name | ast.Constant | None) for b in bounds
    )
    colon = ":" if plain else " : "
    return colon.join(text(each) if each else "" for each in bounds).strip().replace(":  :", "::")


def _literal(value: object) -> str:
    if isinstance(value, str):
        if "\\" in value and value.isprintable() and '"' not in value and value[-1] != "\\":
            return f'r"{value}"'
        return (
            repr(value)
            if '"' in value and "'" not in value
            else json.dumps(value, ensure_ascii=False)
        )
    if isinstance(value, float):
        short = re.sub(r"e\+?(-?)0*(?=\d)", r"e\1", f"{value:.0e}")
        is_round = float(short) == value and value and not 1e-3 <= abs(value) < 1e4
        return short if is_round else re.sub(r"e\+?(-?)0*(?=\d)", r"e\1", repr(value))
    if isinstance(value, bytes) and b'"' not in value:
        return f'b"{repr(value)[2:-1]}"'
    return "..." if value is ... else repr(value)


def _formatted(node: ast.JoinedStr) -> str:
    def inside(part: ast.expr) -> str:
        if isinstance(part, ast.JoinedStr):
            return "".join(map(inside, part.values))
        if isinstance(part, ast.Constant):
            return (
                json.dumps(part.value, ensure_ascii=False)[1:-1]
                .replace("{", "{{")
                .replace("}", "}}")
            )
        assert isinstance(part, ast.FormattedValue)
        code = text(part.value, CHOICE)
        if "\\" in code or "'" in code:
            raise CannotFlattenError("quotes inside an f-string")
        code = f" {code}" if code[0] == "{" else code
        conversion = f"!{chr(part.conversion)}" if part.conversion > 0 else ""
        spec = f":{inside(part.format_spec)}" if part.format_spec else ""
        return "{" + code.replace('"', "'") + conversion + spec + "}"

    return f'f"{inside(node)}"'


def signature(node: ast.arguments) -> list[str]:
    defaults = [None] * (len(node.args) - len(node.defaults)) + node.defaults
    plain, named = (
        [each.arg + (f"={text(value)}" if value else "") for each, value in zip(*pair, strict=True)]
        for pair in ((node.args, defaults), (node.kwonlyargs, node.kw_defaults))
    )
    star = [f"*{node.vararg.arg}"] if node.vararg else ["*"] * bool(named)
    return [*plain, *star, *named, *([f"**{node.kwarg.arg}"] if node.kwarg else [])]
