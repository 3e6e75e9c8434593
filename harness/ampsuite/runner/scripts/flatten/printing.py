"""Lays statements out as `ruff format` does, which the environments of a matrix do not have."""

import ast
import sys
from collections.abc import Iterable, Iterator

from ampsuite.runner.scripts.flatten.expressions import (
    ATOM,
    LAMBDA,
    Part,
    bare,
    brackets,
    joined,
    operands,
    separator,
    signature,
    symbol,
    text,
    tightness,
)
from ampsuite.runner.scripts.flatten.nodes import Remark
from ampsuite.runner.scripts.flatten.source import CannotFlattenError, Imported

WIDTH = 100
_STEP = "    "
_Definition = ast.FunctionDef | ast.ClassDef


def import_lines(imports: Iterable[Imported]) -> Iterator[str]:
    """The standard library's, then the others', each followed by a blank line."""
    for standard in (True, False):
        group = [
            i for i in imports if (i.module.split(".")[0] in sys.stdlib_module_names) == standard
        ]
        members: dict[str, list[str]] = {}
        for each in sorted(group, key=lambda i: (i.module, i.member or "")):
            alias = f" as {each.alias}" if each.alias else ""
            if each.member:
                members.setdefault(each.module, []).append(each.member + alias)
            else:
                yield f"import {each.module}{alias}"
        yield from (f"from {module} import {', '.join(names)}" for module, names in members.items())
        yield from [""] * bool(group)


def printed(block: list[ast.stmt], indent: str = "") -> list[str]:
    lines: list[str] = []
    remarks: list[str] = []
    previous: ast.stmt | None = None
    gap = 0
    for node in block:
        if isinstance(node, Remark):
            remarks += [f"{indent}# {node.text}"] * bool(node.text)
            gap = gap or int(not node.text)
            continue
        if (
            isinstance(node, ast.Assign)
            and isinstance(node.value, ast.Name)
            and [text(t) for t in node.targets] == [node.value.id]
        ):
            continue  # two variables that were given one name
        if isinstance(node, _Definition) or isinstance(previous, _Definition):
            gap = 1 if indent else 2
        elif not indent and (_is_a_loop(node) or (previous and _is_a_loop(previous))):
            gap = 1
        lines += [""] * (gap if previous else 0) + remarks + _statement(node, indent)
        remarks, previous, gap = [], node, 0
    return lines or [*remarks, f"{indent}pass"]


def _is_a_loop(node: ast.stmt) -> bool:
    return isinstance(node, ast.For | ast.While) and len(node.body) > 2


def _statement(node: ast.stmt, indent: str) -> list[str]:
    def line(before: str, value: ast.expr, after: str = "") -> list[str]:
        return _clause(indent, before, value, after)

    def body(block: list[ast.stmt], heading: str = "") -> list[str]:
        if heading and not block:
            return []
        opens_with_one = block and isinstance(block[0], _Definition)
        gap = [""] * bool(opens_with_one and not isinstance(node, _Definition))
        return [indent + heading] * bool(heading) + gap + printed(block, indent + _STEP)

    match node:
        case ast.Expr(ast.Yield(ast.expr() as value)):
            return line("yield ", value)
        case ast.Expr(value):
            return _broken(indent, "", value, "")
        case ast.Assign(targets, value):
            return line("".join(f"{bare(each)} = " for each in targets), value)
        case ast.AugAssign(target, op, value):
            return line(f"{text(target)} {symbol(op)}= ", value)
        case ast.AnnAssign(target, kind, value):
            start = f"{text(target)}: {text(kind)}"
            return line(f"{start} = ", value) if value else [indent + start]
        case ast.Return(value):
            return line("return ", value) if value else [f"{indent}return"]
        case ast.Raise(error, None):
            return line("raise ", error) if error else [f"{indent}raise"]
        case ast.Raise(ast.expr() as error, ast.expr() as cause):
            return line("raise ", error, f" from {text(cause)}")
        case ast.Assert(test, message):
            return _assertion(indent, test, message)
        case ast.Delete(targets):
            return [f"{indent}del {', '.join(map(text, targets))}"]
        case ast.Pass() | ast.Break() | ast.Continue():
            return [indent + type(node).__name__.lower()]
        case ast.If(test, block, [ast.If() as other]):
            first, *rest = _statement(other, indent)
            return [*line("if ", test, ":"), *body(block), first.replace("if", "elif", 1), *rest]
        case ast.If(test, block, orelse) | ast.While(test, block, orelse):
            word = type(node).__name__.lower()
            return line(f"{word} ", test, ":") + body(block) + body(orelse, "else:")
        case ast.For(target, items, block, orelse):
            heading = _clause(indent, f"for {bare(target)} in ", items, ":", bare_tuple=False)
            return heading + body(block) + body(orelse, "else:")
        case ast.With(items, block):
            return _with(indent, items) + body(block)
        case ast.Try(block, handlers, orelse, last):
            lines = [f"{indent}try:", *body(block)]
            for each in handlers:
                caught = (f" {text(each.type)}" if each.type else "") + f" as {each.name}" * bool(
                    each.name
                )
                lines += [f"{indent}except{caught}:", *body(each.body)]
            return lines + body(orelse, "else:") + body(last, "finally:")
        case ast.FunctionDef(name, parameters, block, decorators):
            heading = [f"{indent}def {name}({', '.join(signature(parameters))}):"]
            return [f"{indent}@{text(each)}" for each in decorators] + heading + body(block)
        case ast.ClassDef(name, bases, keywords, block, decorators):
            call = text(ast.Call(ast.Name(name, ast.Load()), bases, keywords)).removesuffix("()")
            heading = [f"{indent}class {call}:"]
            return [f"{indent}@{text(each)}" for each in decorators] + heading + body(block)
    raise CannotFlattenError(f"the use of {type(node).__name__}")


def _fits(*lines: str) -> bool:
    return all(len(line) <= WIDTH for line in lines)


def _clause(
    indent: str, before: str, node: ast.expr, after: str, bare_tuple: bool = True
) -> list[str]:
    """An expression that may be given brackets of its own."""
    if _fits(line := indent + before + (bare(node) if bare_tuple else text(node)) + after):
        return [line]
    inner = node.operand if isinstance(node, ast.UnaryOp) else node
    if (brackets(inner) or isinstance(node, ast.Lambda)) and _fits(
        (lines := _broken(indent, before, node, after))[0]
    ):
        return lines
    parts = operands(node)
    if len(parts) == 2 and (brackets(parts[1][1]) or tightness(parts[1][1]) < parts[1][2]):
        lines = _broken_at_its_end(indent, before, parts, after)
        if _fits(lines[0]):
            return lines
    return _bracketed(indent, before, node, after)


def _bracketed(indent: str, before: str, node: ast.expr, after: str) -> list[str]:
    return [f"{indent}{before}(", *_broken(indent + _STEP, "", node, ""), f"{indent}){after}"]


def _broken_at_its_end(indent: str, before: str, parts: list[Part], after: str) -> list[str]:
    *start, (operator, last, level) = parts
    return _broken(indent, f"{before}{joined(start)} {operator}", last, after, level)


def _broken(indent: str, before: str, node: ast.expr, after: str, level: int = LAMBDA) -> list[str]:
    """Where a line may end: inside brackets, or in those of the node itself."""
    if _fits(line := indent + before + text(node, level) + after):
        return [line]
    if tightness(node) < level:
        return _bracketed(indent, before, node, after)
    if parts := operands(node):
        parts[0] = (before, *parts[0][1:])
        ends = [""] * (len(parts) - 1) + [after]
        pairs = zip(parts, ends, strict=True)
        return [x for (start, each, n), end in pairs for x in _broken(indent, start, each, end, n)]
    match node:
        case ast.Lambda(_, result):
            return _clause(
                indent, before + text(node).partition(": ")[0] + ": ", result, after, False
            )
        case ast.Starred(value):
            return _broken(indent, f"{before}*", value, after, ATOM)
        case ast.UnaryOp(op, value):
            return _broken(indent, before + symbol(op), value, after, tightness(node))
        case ast.Call(ast.Attribute(owner, name), args, keywords):
            call = text(ast.Call(ast.Name(f".{name}", ast.Load()), args, keywords))
            if not (args or keywords) or not _fits(f"{indent}{before}{text(owner)}.{name}("):
                return _broken(indent, before, owner, call + after, ATOM)
        case ast.Attribute(owner) | ast.Subscript(owner):
            rest = text(node).removeprefix(text(owner, ATOM))
            return _broken(indent, before, owner, rest + after, ATOM)
    found = brackets(node)
    if not found or not found[1]:
        return [line]
    opening, parts, closing = found
    inner, comma = indent + _STEP, separator(node)
    inside = [inner + joined(parts, comma)]
    is_listing = comma and not isinstance(node, ast.Call)
    if is_listing or not _fits(*inside):
        end = comma if is_listing or len(parts) > 1 else ""
        inside = [x for start, each, n in parts for x in _broken(inner, start, each, end, n)]
    return [indent + before + opening, *inside, indent + closing[-1] + after]


def _assertion(indent: str, test: ast.expr, message: ast.expr | None) -> list[str]:
    if message is None:
        return _clause(indent, "assert ", test, "", False)
    if _fits(line := f"{indent}assert {text(test)}, {text(message)}"):
        return [line]
    if _fits(f"{indent}assert {text(test)}, ("):
        return _bracketed(indent, f"assert {text(test)}, ", message, "")
    return _clause(indent, "assert ", test, f", {text(message)}", False)


def _with(indent: str, items: list[ast.withitem]) -> list[str]:
    parts = [
        (i.context_expr, f" as {text(i.optional_vars)}" if i.optional_vars else "") for i in items
    ]
    if _fits(line := f"{indent}with {', '.join(text(node) + name for node, name in parts)}:"):
        return [line]
    if len(parts) == 1:
        return _clause(indent, "with ", parts[0][0], f"{parts[0][1]}:", False)
    inside = [x for node, name in parts for x in _broken(indent + _STEP, "", node, f"{name},")]
    return [f"{indent}with (", *inside, f"{indent}):"]
