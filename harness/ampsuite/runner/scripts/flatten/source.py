"""Reads the source of a case, and of the harness's modules that it imports."""

import ast
import functools
import importlib
import inspect
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from types import ModuleType

Function = ast.FunctionDef | ast.Lambda
Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
Deferred = ast.FunctionDef | ast.Lambda | ast.GeneratorExp | ast.ClassDef  # runs later, or may

_COMMENT = re.compile(r"\s*# (?!noqa|type:)(.+)")


class CannotFlattenError(Exception):
    """The form does something that a flat script could not be trusted to repeat."""


@dataclass(frozen=True, eq=False)
class Definition:
    module: ModuleType
    name: str
    node: ast.FunctionDef | ast.ClassDef | ast.expr  # the last is a constant's value


@dataclass(frozen=True)
class Imported:
    module: str
    member: str | None  # None in a plain `import`
    alias: str | None

    @property
    def name(self) -> str:
        return self.alias or self.member or self.module.partition(".")[0]


def is_ours(module: str) -> bool:
    return module.partition(".")[0] == "ampsuite"


def children(node: ast.AST) -> list[ast.AST]:
    """As `ast.iter_child_nodes`, at a third of its cost. A run flattens some 400 forms."""
    found = []
    for field in node._fields:
        value = getattr(node, field, None)
        if type(value) is list:
            found += [each for each in value if isinstance(each, ast.AST)]
        elif field != "ctx" and isinstance(value, ast.AST):
            found.append(value)
    return found


def walk(*nodes: ast.AST) -> list[ast.AST]:
    found = list(nodes)
    for node in found:
        if not isinstance(node, ast.Name | ast.Constant):
            found += children(node)
    return found


def loads(*nodes: ast.AST) -> list[str]:
    names = (node for node in walk(*nodes) if isinstance(node, ast.Name))
    return [name.id for name in names if not isinstance(name.ctx, ast.Store)]


def imports_of(node: ast.Import | ast.ImportFrom) -> list[Imported]:
    if isinstance(node, ast.Import):
        return [Imported(each.name, None, each.asname) for each in node.names]
    if node.level or node.names[0].name == "*":
        raise CannotFlattenError("a relative or starred import")
    return [Imported(str(node.module), each.name, each.asname) for each in node.names]


def _definitions(module: ModuleType, node: ast.stmt) -> Iterator[Definition | Imported]:
    match node:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
            yield Definition(module, name, node)
        case ast.Import() | ast.ImportFrom():
            yield from imports_of(node)
        case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, value) if value:
            yield Definition(module, name, value)
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if len(targets) == len(values):
            for target, each in zip(targets, values, strict=True):
                yield from _definitions(module, ast.Assign([target], each))
        case ast.Expr(ast.Constant()):
            pass
        case _:
            raise CannotFlattenError(f"{module.__name__} does more than import and define")


class Parsed:
    def __init__(self, module: ModuleType) -> None:
        text = inspect.getsource(module)
        self.lines, self.tree = text.split("\n"), ast.parse(text)
        found = [each for node in self.tree.body for each in _definitions(module, node)]
        self.names = {each.name: each for each in found}
        if len(self.names) < len(found):
            raise CannotFlattenError(f"{module.__name__} binds a name twice")

    def comments(self, node: ast.stmt) -> list[str]:
        """Those above the statement, and the one at its end."""
        found: list[str] = []
        while above := _COMMENT.match(self.lines[node.lineno - 2 - len(found)]):
            found.insert(0, above[1])
        if node.end_lineno and not hasattr(node, "body"):
            rest = self.lines[node.end_lineno - 1].encode()[node.end_col_offset :].decode()
            found += _COMMENT.findall(rest)
        return found


parsed = functools.cache(Parsed)


def follow(found: Definition | Imported | None) -> Definition | Imported | ModuleType | None:
    """An import of the harness's leads on, to its module or its definition."""
    if not isinstance(found, Imported) or not is_ours(found.module):
        return found
    if found.member is None:
        raise CannotFlattenError(f"import {found.module}")
    module = importlib.import_module(found.module)
    value = getattr(module, found.member, None)
    return value if isinstance(value, ModuleType) else resolve(module, found.member)


@functools.cache
def resolve(module: ModuleType, name: str) -> Definition | Imported | ModuleType | None:
    return follow(parsed(module).names.get(name))


class Outline:
    """What decides how a function can be inlined."""

    def __init__(self, node: Function) -> None:
        body = [ast.Return(node.body)] if isinstance(node, ast.Lambda) else node.body
        self.doc = "" if isinstance(node, ast.Lambda) else ast.get_docstring(node) or ""
        self.body = body[1:] if self.doc else body
        self.loads = Counter(loads(*self.body))
        self.stores: Counter[str] = Counter()
        self.captured: set[str] = set()  # read by code that runs later, or more than once
        self.is_generator = self.has_closures = False
        self.size = 0  # in statements
        for statement in self.body:
            self._read(statement)
        only = self.body[0] if len(self.body) == 1 else None
        self.expression = only.value if isinstance(only, ast.Return) else None

    def _read(self, node: ast.AST) -> None:
        self.size += isinstance(node, ast.stmt)
        self.is_generator |= isinstance(node, ast.Yield | ast.YieldFrom)
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            self.stores[node.id] += 1
        elif isinstance(node, ast.FunctionDef | ast.ClassDef | ast.ExceptHandler) and node.name:
            self.stores[node.name] += 1
        if isinstance(node, Deferred | Comprehension):
            self.has_closures |= isinstance(node, Deferred)
            once = loads(node.generators[0].iter) if isinstance(node, Comprehension) else []
            self.captured |= set(Counter(loads(node)) - Counter(once))
        else:
            for child in children(node):
                self._read(child)


outline = functools.cache(Outline)


@functools.cache
def _referred_to(definition: Definition) -> list[Definition]:
    node = definition.node
    code = outline(node).body if isinstance(node, ast.FunctionDef) else [node]
    calls = [
        n for n in walk(*code) if isinstance(n, ast.Call) and isinstance(n.func, ast.Attribute)
    ]
    # What is handed to torch, as in `torch.compile(f)`, counts twice, so that it stays a function.
    names = loads(*code) + [a.id for call in calls for a in call.args if isinstance(a, ast.Name)]
    found = (resolve(definition.module, name) for name in names if name != "Run")
    return [each for each in found if isinstance(each, Definition)]


def references(form: Definition) -> Counter[Definition]:
    """How often each definition is named in the code that the form reaches."""
    counts: Counter[Definition] = Counter()
    reached = [form]
    for definition in reached:
        for each in _referred_to(definition):
            reached += [each] * (each not in counts)
            counts[each] += 1
    return counts
