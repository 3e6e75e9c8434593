"""Writes the constant arguments of a class into it: `Gate(-1e9)` becomes `Gate()`."""

import ast
from collections import Counter
from typing import Any

from ampsuite.runner.scripts.flatten.inlining import Arguments, Callee, Inliner
from ampsuite.runner.scripts.flatten.nodes import MARK, base_name, dotted, load
from ampsuite.runner.scripts.flatten.rewriting import RUN, Scope
from ampsuite.runner.scripts.flatten.source import (
    CannotFlattenError,
    Definition,
    is_ours,
    loads,
    walk,
)


class Specialiser(Inliner):
    def __init__(self, references: Counter[Definition]) -> None:
        super().__init__(references)
        self.folded_attributes: set[str] = set()
        self._given: dict[ast.ClassDef, Arguments] = {}
        self._constructing: ast.ClassDef | None = None

    def _constructor(self, function: ast.expr) -> tuple[Definition, Callee] | None:
        found = self.definitions.get(dotted(function))
        if found and isinstance(found.node, ast.ClassDef):
            for each in found.node.body:
                if isinstance(each, ast.FunctionDef) and each.name == "__init__":
                    return found, Callee(each, Scope(found.module, {}), self.references[found])
        return None

    def takes_run(self, function: ast.expr) -> bool:
        if found := self._constructor(function):
            return any(each.arg == "run" for each in found[1].node.args.args)
        return super().takes_run(function)

    def finish_call(
        self, call: ast.Call, under_way: bool, target: ast.expr | None
    ) -> ast.expr | None:
        if found := self._constructor(call.func):
            definition, constructor = found
            assert isinstance(definition.node, ast.ClassDef)
            arguments = self.arguments(constructor, call, skip=1)
            is_alone = constructor.named == 1 or is_ours(definition.module.__name__)
            if is_alone and arguments and all(map(self._is_closed, arguments.values())):
                earlier = self._given.setdefault(definition.node, arguments)
                if any(ast.dump(earlier[name]) != ast.dump(arguments[name]) for name in earlier):
                    raise CannotFlattenError(f"{definition.name} is made in two ways")
                self.under_way = True
                return ast.Call(call.func, [], [])
        return super().finish_call(call, under_way, target)

    def _is_closed(self, node: ast.expr) -> bool:
        """It is static, and reads no variable of its caller's."""
        own = {each.arg for each in walk(node) if isinstance(each, ast.arg)}
        outer = [name for name in loads(node) if MARK in name and name not in own]
        known = (name in self.definitions or base_name(name) in ("run", "device") for name in outer)
        return self.is_static(node) and all(known)

    def method(self, owner: ast.ClassDef, node: ast.FunctionDef, scope: Scope) -> Any:
        if node.name != "__init__" or owner not in self._given:
            return super().method(owner, node, scope)
        self._constructing = owner
        try:
            return self.function(node, scope, self._given[owner])
        finally:
            self._constructing = None

    def bind(self, target: ast.expr, value: ast.expr, scope: Scope) -> None:
        owner = self._constructing
        if owner and isinstance(target, ast.Attribute) and self._is_closed(value):
            uses = [
                n for n in walk(owner) if isinstance(n, ast.Attribute) and n.attr == target.attr
            ]
            stores = sum(isinstance(each.ctx, ast.Store) for each in uses)
            if base_name(dotted(target.value)) == "self" and stores == 1 < len(uses):
                scope.attributes[target.attr] = load(RUN) if dotted(value) == RUN else value
                self.folded_attributes.add(target.attr)
        super().bind(target, value, scope)
