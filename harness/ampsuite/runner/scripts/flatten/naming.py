"""Gives each variable the name that it had in its function, unless another still needs that."""

import ast
import itertools
import math
from collections import defaultdict
from dataclasses import dataclass, field

from ampsuite.runner.scripts.flatten.nodes import MARK, base_name
from ampsuite.runner.scripts.flatten.source import Comprehension, Deferred, children


@dataclass
class _Variable:
    first: int
    last: float = 0
    is_parameter: bool = False
    homes: set[ast.AST | None] = field(default_factory=set)  # the scopes that bind it
    uses: list[tuple[int, tuple[ast.AST, ...]]] = field(
        default_factory=list
    )  # and what encloses each


class _Survey:
    """Where each variable is used, in the order in which the script runs."""

    def __init__(self, statements: list[ast.stmt]) -> None:
        self.variables: dict[str, _Variable] = {}
        self.mentions: list[tuple[ast.AST, str]] = []
        self.loops: dict[ast.AST, range] = {}
        self.outer_names: dict[ast.AST | None, set[str]] = defaultdict(set)  # read in a scope
        for each in statements:
            self._visit(each, ())
        for name, variable in self.variables.items():
            self._extend(name, variable)

    def _mention(self, node: ast.AST, field: str, around: tuple[ast.AST, ...], binds: bool) -> None:
        name, place = getattr(node, field), len(self.mentions)
        self.mentions.append((node, field))
        variable = self.variables.get(name) or self.variables.setdefault(name, _Variable(place))
        variable.uses.append((place, around))
        variable.is_parameter |= isinstance(node, ast.arg)
        if binds and MARK in name:
            scopes = [each for each in around if not isinstance(each, ast.For | ast.While)]
            variable.homes.add(scopes[-1] if scopes else None)

    def _visit(self, node: ast.AST, around: tuple[ast.AST, ...]) -> None:
        if isinstance(node, ast.Name):
            return self._mention(node, "id", around, isinstance(node.ctx, ast.Store))
        if isinstance(node, ast.arg):
            return self._mention(node, "arg", around, True)
        if isinstance(node, ast.FunctionDef | ast.ClassDef | ast.ExceptHandler) and node.name:
            self._mention(node, "name", around, True)
        parts = [node.value, *node.targets] if isinstance(node, ast.Assign) else children(node)
        if isinstance(node, ast.For):
            self._visit(parts.pop(1), around)
        elif isinstance(node, Comprehension):
            first, *others = node.generators
            self._visit(first.iter, around)
            parts = [first.target, *first.ifs, *others, *parts[: -len(node.generators)]]
        start = len(self.mentions)
        if isinstance(node, Deferred | Comprehension | ast.For | ast.While):
            around = (*around, node)
        for each in parts:
            self._visit(each, around)
        if isinstance(node, ast.For | ast.While):
            self.loops[node] = range(start, len(self.mentions))
        return None

    def _extend(self, name: str, variable: _Variable) -> None:
        for place, around in variable.uses:
            variable.last = max(variable.last, place)
            for each in reversed(around):
                if each in variable.homes:
                    break
                if each not in self.loops:
                    self.outer_names[each].add(name)
                    variable.last = math.inf if isinstance(each, Deferred) else variable.last
                elif variable.first not in self.loops[each]:
                    variable.last = max(variable.last, self.loops[each].stop - 1)
            if MARK not in name:
                self.outer_names[None].add(name)

    def clash(self, one: str, other: str) -> bool:
        a, b = self.variables[one], self.variables[other]
        if a.homes & b.homes and a.first <= b.last and b.first <= a.last:
            return True
        return any(other in self.outer_names[home] for home in a.homes) or any(
            one in self.outer_names[home] for home in b.homes
        )


def name_variables(statements: list[ast.stmt]) -> None:
    survey = _Survey(statements)
    holders = defaultdict(list, {name: [name] for name in survey.variables if MARK not in name})
    names = {}
    # Parameters choose first, since a call may name them.
    for variable in sorted(survey.variables, key=lambda v: not survey.variables[v].is_parameter):
        if MARK in variable:
            base = base_name(variable)
            options = itertools.chain([base], (f"{base}_{n}" for n in itertools.count(2)))
            free = (o for o in options if not any(survey.clash(variable, h) for h in holders[o]))
            names[variable] = base if base == "_" else next(free)
            holders[names[variable]].append(variable)
    for node, attribute in survey.mentions:
        name = getattr(node, attribute)
        setattr(node, attribute, names.get(name, name))
