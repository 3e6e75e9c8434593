"""Cuts, out of a case and the modules that it imports, just the definitions that a form uses."""

import ast
import functools
import importlib
import inspect
import re
import sys
from collections.abc import Iterator
from types import ModuleType

from ampsuite.errors import UserError

_PRUNED_CLASS = "Run"  # a script keeps only the members that it uses


@functools.cache
def _parse(module: ModuleType) -> tuple[list[str], ast.Module]:
    source = inspect.getsource(module)
    return source.splitlines(), ast.parse(source)


def _bound_names(node: ast.stmt) -> list[str]:
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return [node.name]
    if isinstance(node, ast.Import | ast.ImportFrom):
        return [alias.asname or alias.name.partition(".")[0] for alias in node.names]
    targets = [node.target] if isinstance(node, ast.AnnAssign) else getattr(node, "targets", [])
    return [
        each.id for target in targets for each in ast.walk(target) if isinstance(each, ast.Name)
    ]


def can_be_sliced(module: ModuleType, form: object) -> bool:
    """Whether the form is a plain function of a module that only imports and defines."""
    _, *statements = _parse(module)[1].body
    names = [_bound_names(node) for node in statements]
    plain = all(bound and "*" not in bound for bound in names)
    return (
        plain
        and inspect.isfunction(form)
        and vars(module).get(form.__name__) is form
        and form.__module__ == module.__name__
    )


def _free_names(node: ast.AST) -> list[str]:
    nodes = list(ast.walk(node))
    names = [each for each in nodes if isinstance(each, ast.Name)]
    local = {each.id for each in names if isinstance(each.ctx, ast.Store)}
    local |= {each.arg for each in nodes if isinstance(each, ast.arg)}
    return [each.id for each in names if each.id not in local]


def _is_ours(node: ast.stmt) -> bool:
    return isinstance(node, ast.ImportFrom) and (node.module or "").startswith("ampsuite")


@functools.cache
def _depth(module: ModuleType) -> int:
    """Greater than that of every module that it imports, which is the order to print them in."""
    imports = [node for node in _parse(module)[1].body if isinstance(node, ast.ImportFrom)]
    others = {sys.modules[str(node.module)] for node in imports if _is_ours(node)} - {module}
    return 1 + max(map(_depth, others), default=0)


def _text(module: ModuleType, node: ast.stmt) -> str:
    first = min(each.lineno for each in (node, *getattr(node, "decorator_list", [])))
    return "\n".join(_parse(module)[0][first - 1 : node.end_lineno])


class Slice:
    def __init__(self) -> None:
        self._plain_imports: set[str] = set()
        self._from_imports: dict[str, set[str]] = {}
        self._definitions: dict[str, tuple[ModuleType, ast.stmt]] = {}
        self._module_names: set[str] = set()  # as in `needs.bf16`, which becomes `bf16`
        self._attributes: set[str] = set()
        self._members: set[ast.stmt] = set()

    def add_code(self, module: ModuleType, node: ast.AST) -> None:
        """Adds all that the code refers to, reading its names as `module` would."""
        nodes = list(ast.walk(node))
        self._attributes |= {each.attr for each in nodes if isinstance(each, ast.Attribute)}
        self._attributes |= {
            each.arg for each in nodes if isinstance(each, ast.keyword) and each.arg
        }
        for name in _free_names(node):
            value = getattr(module, name, None)
            if isinstance(value, ModuleType) and value.__name__.startswith("ampsuite"):
                self._module_names.add(name)
                for each in nodes:
                    if isinstance(each, ast.Attribute) and getattr(each.value, "id", "") == name:
                        self.add(value, each.attr)
            else:
                self.add(module, name)

    def add(self, module: ModuleType, name: str) -> None:
        node = next((n for n in _parse(module)[1].body if name in _bound_names(n)), None)
        if node is None:  # a built-in
            return
        if isinstance(node, ast.Import):
            self._plain_imports.add(ast.unparse(node))
        elif isinstance(node, ast.ImportFrom):
            alias = node.names[_bound_names(node).index(name)]
            if _is_ours(node):
                self.add(importlib.import_module(str(node.module)), alias.name)
            else:
                self._from_imports.setdefault(str(node.module), set()).add(ast.unparse(alias))
        elif name not in self._definitions:
            self._definitions[name] = module, node
            pruned = isinstance(node, ast.ClassDef) and name == _PRUNED_CLASS
            for part in getattr(node, "decorator_list", []) if pruned else [node]:
                self.add_code(module, part)
        elif self._definitions[name][1] is not node:
            raise UserError(f"two definitions of {name!r} would meet in one script; rename one")

    def source(self) -> str:
        self._add_used_members()
        places = sorted(
            set(self._definitions.values()),
            key=lambda place: (_depth(place[0]), place[0].__name__, place[1].lineno),
        )
        code = "\n\n\n".join(self._definition(*place) for place in places)
        for name in self._module_names:
            code = re.sub(rf"\b{name}\.(?=\w)", "", code)
        return "\n\n".join(filter(None, self._import_blocks())) + "\n\n\n" + code

    def _add_used_members(self) -> None:
        module, node = self._definitions[_PRUNED_CLASS]
        assert isinstance(node, ast.ClassDef)
        unused = [member for member in node.body if member not in self._members]
        used = [member for member in unused if self._attributes & set(_bound_names(member))]
        for member in used:
            self._members.add(member)
            self.add_code(module, member)
        if used:
            self._add_used_members()

    def _definition(self, module: ModuleType, node: ast.stmt) -> str:
        if not isinstance(node, ast.ClassDef) or node.name != _PRUNED_CLASS:
            return _text(module, node)
        heading = [f"@{ast.unparse(each)}" for each in node.decorator_list]
        members = [
            "\n" * isinstance(member, ast.FunctionDef) + _text(module, member)
            for member in node.body
            if member in self._members
        ]
        return "\n".join([*heading, f"class {node.name}:", *members])

    def _import_blocks(self) -> Iterator[str]:
        lines = sorted(self._plain_imports) + [
            f"from {module} import {', '.join(sorted(names))}"
            for module, names in sorted(self._from_imports.items())
        ]
        for of_torch in (False, True):
            yield "\n".join(
                line for line in lines if line.split()[1].startswith("torch") == of_torch
            )
