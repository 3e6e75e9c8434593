"""Takes out what folding and inlining have left without a use."""

import ast
from collections import Counter

from ampsuite.runner.scripts.flatten.nodes import (
    MARK,
    Remark,
    base_name,
    dotted,
    is_harmless,
    is_literal,
)
from ampsuite.runner.scripts.flatten.source import loads, walk

_BLOCKS = ("body", "orelse", "finalbody", "handlers")


def prune(
    statements: list[ast.stmt], folded_attributes: set[str]
) -> tuple[list[ast.stmt], set[str]]:
    """Also gives the names that are still read."""
    nodes = walk(*statements)
    read = Counter(n.id for n in nodes if isinstance(n, ast.Name) and type(n.ctx) is not ast.Store)
    attributes = {n.attr for n in nodes if isinstance(n, ast.Attribute) and type(n.ctx) is ast.Load}

    def is_idle(node: ast.stmt) -> bool:
        match node:
            case ast.Assign([ast.Name(name)], value) if MARK in name and not read[name]:
                plain = is_literal(value) or isinstance(value, ast.Name | ast.Lambda)
                return plain or is_harmless(value)
            case ast.Assign([ast.Attribute(ast.Name(owner), name)], value):
                unread = name not in attributes or isinstance(value, ast.Name)
                return base_name(owner) == "self" and name in folded_attributes and unread
            case ast.FunctionDef("__init__", body=[ast.Expr(ast.Call(function, [], []))]):
                return dotted(function) == "?.__init__" and len(node.args.args) == 1
            case ast.FunctionDef(name, decorator_list=[]) | ast.ClassDef(name, decorator_list=[]):
                return MARK in name and not read[name]
        return False

    def pruned(block: list[ast.stmt]) -> list[ast.stmt]:
        """From the end, since a statement that goes can leave earlier ones without a use."""
        kept: list[ast.stmt] = []
        dropped = False
        for node in reversed(block):
            if isinstance(node, Remark):
                kept += [node] * (not dropped or not node.text)
                continue
            for field in _BLOCKS:
                if hasattr(node, field):
                    setattr(node, field, pruned(getattr(node, field)))
            if dropped := is_idle(node):
                read.subtract(loads(node))
            else:
                kept.append(node)
        return kept[::-1]

    return pruned(statements), set(+read)
