"""Copies code into the script, with its variables told apart and its constants folded.

`inlining` adds what happens at a call, and `lowering` what becomes of `run`.
"""

import ast
import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from ampsuite.runner.scripts.flatten.folding import does_nothing, fold, item, truth
from ampsuite.runner.scripts.flatten.nodes import (
    MARK,
    Remark,
    dotted,
    is_harmless,
    is_literal,
    load,
    store,
)
from ampsuite.runner.scripts.flatten.source import (
    CannotFlattenError,
    Comprehension,
    Definition,
    Function,
    Imported,
    follow,
    imports_of,
    is_ours,
    loads,
    outline,
    parsed,
    resolve,
    walk,
)

RUN = f"run{MARK}"
_NOT_FOLLOWED = ast.Global | ast.Nonlocal | ast.Match | ast.AsyncFunctionDef | ast.NamedExpr


@dataclass
class Scope:
    """The body of one function, as it is being copied."""

    module: ModuleType
    names: dict[str, ast.expr]  # what stands for each name, with those of enclosing functions
    function: Function | None = None
    # Where the body is inlined, these take the place of its `return` and its `yield`.
    on_return: Callable[[ast.expr, "Scope"], None] | None = None
    on_yield: Callable[[ast.expr], None] | None = None
    branches: int = 0  # the rewriter's count where the body began
    returned: bool = False
    attributes: dict[str, ast.expr] = field(default_factory=dict)  # those of `self` that are known


class Rewriter:
    def __init__(self) -> None:
        self.out: list[ast.stmt] = []  # the block that is being written
        self.branches = self.loops = self.functions = 0  # how many enclose that block
        # Part of the present statement has had an effect, so nothing may be put ahead of it.
        self.under_way = False
        self.imports: dict[str, set[Imported]] = {}
        self.definitions: dict[str, Definition] = {}
        self.assigned_once: set[str] = set()
        self.values: dict[str, ast.expr] = {}  # what is written in place of a variable
        self.closures: dict[str | ast.Lambda, tuple[Function, Scope]] = {}
        self._ids: dict[Definition, str] = {}
        self._numbers = itertools.count(1)

    # Names

    def variable(self, name: str, once: bool = True) -> str:
        variable = f"{name}{MARK}{next(self._numbers)}"
        if once:
            self.assigned_once.add(variable)
        return variable

    def enter(self, function: Function, outer: Scope) -> Scope:
        stores = outline(function).stores
        own = {name: load(self.variable(name, count == 1)) for name, count in stores.items()}
        return Scope(
            outer.module,
            outer.names | own,
            function,
            branches=self.branches,
            attributes=outer.attributes,
        )

    def name(self, node: ast.Name, scope: Scope) -> ast.expr:
        found = scope.names.get(node.id)
        if found is None:
            return self.link(resolve(scope.module, node.id)) or load(node.id)
        if not isinstance(found, ast.Name):
            return found
        known = self.values.get(found.id) if isinstance(node.ctx, ast.Load) else None
        return known or ast.Name(found.id, node.ctx)

    def link(self, found: Definition | Imported | ModuleType | None) -> ast.expr | None:
        if isinstance(found, ModuleType):
            raise CannotFlattenError(f"{found.__name__} is used as a value")
        if isinstance(found, Imported):
            self.imports.setdefault(found.name, set()).add(found)
            return load(found.name)
        if found is None:
            return None
        if is_ours(found.module.__name__) and isinstance(found.node, ast.Constant):
            return found.node
        if found not in self._ids:
            self._ids[found] = self.variable(found.name)
            self.definitions[self._ids[found]] = found
        return load(self._ids[found])

    def is_static(self, node: ast.expr) -> bool:
        """It can be written wherever it is used, in place of a variable."""
        if isinstance(node, ast.Name) and MARK in node.id:
            return node.id == RUN or node.id in self.definitions or node.id in self.closures
        return isinstance(node, ast.Lambda) or is_literal(node)

    # Expressions

    def expression(self, node: ast.expr, scope: Scope) -> ast.expr:
        match node:
            case ast.Constant():
                return node
            case ast.Name():
                return self.name(node, scope)
            case ast.Attribute():
                return self.attribute(node, scope)
            case ast.Call():
                return self.call(node, scope) or ast.Constant(None)
            case ast.IfExp(test, body, orelse):
                test = self.expression(test, scope)
                if truth(test) is not None:
                    return self.expression(body if truth(test) else orelse, scope)
                self.under_way = True
                return ast.IfExp(test, self.expression(body, scope), self.expression(orelse, scope))
            case ast.BoolOp():
                return self._boolean(node, scope)
            case ast.Lambda():
                made = self.function(node, scope)
                self.closures[made] = node, scope
                return made
            case ast.Subscript(ast.Name(name), key, ast.Load()) if name.isupper():
                return self._look_up(load(name), key, scope)
            case ast.Yield() | ast.YieldFrom() if scope.on_yield:
                raise CannotFlattenError("the value of a `yield` is used")
        if isinstance(node, Comprehension):
            return self._comprehension(node, scope)
        return fold(self.copy(node, scope))

    def copy(self, node: Any, scope: Scope) -> Any:
        """A node of the same kind, whose expressions are rewritten."""
        if isinstance(node, _NOT_FOLLOWED):
            raise CannotFlattenError(f"the use of {type(node).__name__}")

        def part(value: Any) -> Any:
            if isinstance(value, ast.expr):
                return self.expression(value, scope)
            if isinstance(value, list):
                return [part(each) for each in value]
            return self.copy(value, scope) if isinstance(value, ast.keyword) else value

        return type(node)(*[part(getattr(node, name)) for name in node._fields])

    def attribute(self, node: ast.Attribute, scope: Scope) -> ast.expr:
        if isinstance(node.value, ast.Name):
            owner = node.value.id
            if owner == "self" and node.attr in scope.attributes:
                return scope.attributes[node.attr]
            module = None if owner in scope.names else resolve(scope.module, owner)
            if isinstance(module, ModuleType):
                return self.link(resolve(module, node.attr)) or load(node.attr)
        return ast.Attribute(self.expression(node.value, scope), node.attr, node.ctx)

    def call(self, node: ast.Call, scope: Scope, target: ast.expr | None = None) -> ast.expr | None:
        """Its value; or None, if that has already been assigned to `target`."""
        raise NotImplementedError

    def _boolean(self, node: ast.BoolOp, scope: Scope) -> ast.expr:
        decisive, kept = isinstance(node.op, ast.Or), []
        for each in node.values:
            value = self.expression(each, scope)
            if truth(value) in (None, decisive) or each is node.values[-1]:
                kept.append(value)
            if truth(value) is decisive:
                break
            self.under_way |= bool(kept) and each is not node.values[-1]
        match kept:
            case [ast.Compare() as test, ast.Constant(bool() as last)] if is_harmless(test):
                return kept[last is decisive]
        return ast.BoolOp(node.op, kept) if len(kept) > 1 else kept[0]

    def _look_up(self, table: ast.Name, key: ast.expr, scope: Scope) -> ast.expr:
        """Of a table of constants, only the entry that is asked for is written."""
        name, key = self.name(table, scope), self.expression(key, scope)
        found = self.definitions.get(dotted(name))
        if found and isinstance(found.node, ast.Dict) and isinstance(key, ast.Constant):
            entry = item(found.node, key.value)
            if entry:
                return self.expression(entry, Scope(found.module, {}))
        return ast.Subscript(name, key, ast.Load())

    def _comprehension(self, node: Comprehension, scope: Scope) -> ast.expr:
        targets = walk(*(each.target for each in node.generators))
        own = {t.id: load(self.variable(t.id, False)) for t in targets if isinstance(t, ast.Name)}
        inner = Scope(scope.module, scope.names | own, attributes=scope.attributes)
        generators: list[ast.comprehension] = []
        for each in node.generators:
            items = self.expression(each.iter, inner if generators else scope)
            self.under_way = True
            tests = [self.expression(test, inner) for test in each.ifs]
            target = self.expression(each.target, inner)
            generators.append(ast.comprehension(target, items, tests, each.is_async))
        if isinstance(node, ast.DictComp):
            key, value = self.expression(node.key, inner), self.expression(node.value, inner)
            return ast.DictComp(key, value, generators)
        return type(node)(self.expression(node.elt, inner), generators)

    # Statements

    @contextlib.contextmanager
    def nested(self, branch: bool = True, loop: bool = False) -> Iterator[list[ast.stmt]]:
        """What is written inside goes into a block of its own."""
        outer = self.out, self.branches, self.loops
        self.out, self.branches, self.loops = [], self.branches + branch, self.loops + loop
        try:
            yield self.out
        finally:
            self.out, self.branches, self.loops = outer

    def block(self, body: list[ast.stmt], scope: Scope, **kind: bool) -> list[ast.stmt]:
        with self.nested(**kind) as written:
            self.statements(body, scope)
        return written

    def statements(self, body: Iterable[ast.stmt], scope: Scope) -> None:
        for node in body:
            if scope.returned:
                return
            start, self.under_way = len(self.out), False
            self.statement(node, scope)
            if len(self.out) > start and hasattr(node, "lineno"):
                self.out[start:start] = map(Remark, parsed(scope.module).comments(node))

    def statement(self, node: ast.stmt, scope: Scope) -> None:
        match node:
            case ast.Assign([target], value):
                self.assign(self.expression(target, scope), value, scope)
            case ast.AnnAssign(target, _, value):
                target = self.expression(target, scope)
                if isinstance(value, ast.Constant):  # declared as a variable, so it stays one
                    self.assigned_once.discard(dotted(target))
                if value is not None:
                    self.assign(target, value, scope)
            case ast.Expr(value):
                made = self.expression(value, scope)
                if not isinstance(made, ast.Name | ast.Constant):
                    self.out.append(ast.Expr(made))
            case ast.Return(value):
                self._return(value, scope)
            case ast.If(test, body, orelse):
                test = self.expression(test, scope)
                if truth(test) is None:
                    self.out.append(ast.If(test, *(self.block(b, scope) for b in (body, orelse))))
                else:
                    self.statements(body if truth(test) else orelse, scope)
            case ast.For(target, items, body, orelse):
                items, target = self.expression(items, scope), self.expression(target, scope)
                blocks = self.block(body, scope, loop=True), self.block(orelse, scope)
                self.out.append(ast.For(target, items, *blocks))
            case ast.While(test, body, orelse):
                self.under_way = True
                test = self.expression(test, scope)
                blocks = self.block(body, scope, loop=True), self.block(orelse, scope)
                self.out.append(ast.While(test, *blocks))
            case ast.With():
                self._with(node, scope)
            case ast.Try():
                self._try(node, scope)
            case ast.Import() | ast.ImportFrom():
                for each in imports_of(node):
                    scope.names[each.name] = self.link(follow(each)) or load(each.name)
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                variable = dotted(scope.names[name])
                self.out.append(self.define(variable, node, scope))
                if isinstance(node, ast.FunctionDef) and variable in self.assigned_once:
                    self.closures[variable] = node, scope
            case _:
                self.out.append(self.copy(node, scope))

    def assign(self, target: ast.expr, source: ast.expr, scope: Scope) -> None:
        """`target` is already rewritten, and `source` is not."""
        if pairs := _pairs(target, source):
            names = [[scope.names.get(name) for name in loads(value)] for _, value in pairs]
            changing = [
                (ast.Tuple([], ast.Store()) if self._is_itself(*pair, scope) else pair[0], pair[1])
                for pair in pairs
            ]
            if _can_be_taken_in_turn(changing, [loads(*filter(None, each)) for each in names]):
                for each, value in pairs:
                    self.under_way = False
                    self.assign(each, value, scope)
                return
        if isinstance(source, ast.Call):
            made = self.call(source, scope, target)
        else:
            made = self.expression(source, scope)
        if made is not None:
            self.bind(target, made, scope)

    def _is_itself(self, target: ast.expr, source: ast.expr, scope: Scope) -> bool:
        found = scope.names.get(dotted(self.unwrapped(source)))
        return isinstance(found, ast.Name) and found.id == dotted(target)

    def unwrapped(self, node: ast.expr) -> ast.expr:
        """Without a call that only hands its argument back."""
        return node

    def bind(self, target: ast.expr, value: ast.expr, scope: Scope) -> None:
        pairs = _pairs(target, value)
        if pairs and _can_be_taken_in_turn(pairs, [loads(each) for _, each in pairs]):
            for pair in pairs:
                self.bind(*pair, scope)
            return
        if isinstance(target, ast.Name):
            if dotted(value) == target.id:
                return
            is_alias = isinstance(value, ast.Name) and self.stays(value.id, scope)
            if target.id in self.assigned_once and (is_alias or self.is_static(value)):
                self.values[target.id] = value
        self.out.append(ast.Assign([target], value))

    def stays(self, variable: str, scope: Scope) -> bool:
        """Whether the variable keeps its value for as long as this body may look at it."""
        if variable in self.assigned_once:
            return True
        if scope.function is None or outline(scope.function).has_closures or not scope.on_return:
            return False
        return variable not in (dotted(scope.names[n]) for n in outline(scope.function).stores)

    def _return(self, value: ast.expr | None, scope: Scope) -> None:
        if scope.on_return:
            scope.on_return(value or ast.Constant(None), scope)
        else:
            self.out.append(ast.Return(value and self.expression(value, scope)))
        scope.returned = self.branches == scope.branches

    def _with(self, node: ast.With, scope: Scope) -> None:
        items = []
        for each in node.items:
            context = self.expression(each.context_expr, scope)
            target = each.optional_vars and self.expression(each.optional_vars, scope)
            if target or not does_nothing(context):
                items.append(ast.withitem(context, target))
                self.under_way = True
        if items:
            self.out.append(ast.With(items, self.block(node.body, scope, branch=False)))
        else:
            self.statements(node.body, scope)

    def _try(self, node: ast.Try, scope: Scope) -> None:
        if any(isinstance(each, ast.Import | ast.ImportFrom) for each in node.body):
            raise CannotFlattenError("an import that may fail")
        body, handlers = self.block(node.body, scope), []
        for each in node.handlers:
            kind = each.type and self.expression(each.type, scope)
            name = each.name and dotted(scope.names[each.name])
            handlers.append(ast.ExceptHandler(kind, name, self.block(each.body, scope)))
        rest = self.block(node.orelse, scope), self.block(node.finalbody, scope)
        self.out.append(ast.Try(body, handlers, *rest))

    # Functions and classes that stay in the script

    def define(self, name: str, node: ast.FunctionDef | ast.ClassDef, scope: Scope) -> ast.stmt:
        decorators = [self.expression(each, scope) for each in node.decorator_list]
        made = (
            self.function(node, scope) if isinstance(node, Function) else self._class(node, scope)
        )
        made.name, made.decorator_list = name, decorators
        return made

    def function(self, node: Any, outer: Scope, given: dict[str, ast.expr] | None = None) -> Any:
        """Without annotations, and without `run` or the parameters whose values are `given`."""
        given, under_way = {"run": load(RUN), **(given or {})}, self.under_way
        self.functions += 1
        try:
            with self.nested() as body:
                self.loops, scope = 0, self.enter(node, outer)
                parameters = self._parameters(node.args, given, scope, outer)
                if isinstance(node, ast.Lambda):
                    self.under_way = True
                    return ast.Lambda(parameters, self.expression(node.body, scope))
                self.statements(outline(node).body, scope)
                return ast.FunctionDef(node.name, parameters, _remarks(node, outer) + body, [])
        finally:
            self.functions, self.under_way = self.functions - 1, under_way

    def _parameters(
        self, node: ast.arguments, given: dict[str, ast.expr], scope: Scope, outer: Scope
    ) -> ast.arguments:
        assert scope.function
        stores = outline(scope.function).stores

        def kept(parameter: ast.arg | None) -> ast.arg | None:
            if parameter is None:
                return None
            name = parameter.arg
            scope.names[name] = given.get(name) or load(self.variable(name, name not in stores))
            return None if name in given else ast.arg(dotted(scope.names[name]))

        def with_defaults(parameters: list[ast.arg], defaults: list[Any]) -> list[Any]:
            padded = [None] * (len(parameters) - len(defaults)) + defaults
            pairs = zip(map(kept, parameters), padded, strict=True)
            return [
                (each, value and self.expression(value, outer)) for each, value in pairs if each
            ]

        plain = with_defaults(node.posonlyargs + node.args, node.defaults)
        named = with_defaults(node.kwonlyargs, node.kw_defaults)
        return ast.arguments(
            posonlyargs=[],
            args=[each for each, _ in plain],
            vararg=kept(node.vararg),
            kwonlyargs=[each for each, _ in named],
            kw_defaults=[value for _, value in named],
            kwarg=kept(node.kwarg),
            defaults=[value for _, value in plain if value],
        )

    def _class(self, node: ast.ClassDef, outer: Scope) -> ast.ClassDef:
        scope, body = Scope(outer.module, outer.names), _remarks(node, outer)
        members = Scope(outer.module, dict(outer.names))
        for each in node.body:
            match each:
                case ast.FunctionDef():
                    decorators = [self.expression(d, members) for d in each.decorator_list]
                    method = self.method(node, each, scope)
                    method.decorator_list, members.names[each.name] = decorators, load(each.name)
                    body.append(method)
                case ast.AnnAssign(value=None) if not node.decorator_list:
                    pass
                case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)):
                    members.names[name], self.under_way = store(name), True
                    body.append(self.copy(each, members))
                case ast.Expr(ast.Constant()) | ast.Pass():
                    pass
                case _:
                    raise CannotFlattenError(f"class {node.name} does more than define")
        bases = [self.expression(each, outer) for each in node.bases]
        keywords = [self.copy(each, outer) for each in node.keywords]
        return ast.ClassDef(node.name, bases, keywords, body, [])

    def method(self, owner: ast.ClassDef, node: ast.FunctionDef, scope: Scope) -> Any:
        return self.function(node, scope)


def _remarks(node: ast.FunctionDef | ast.ClassDef, scope: Scope) -> list[ast.stmt]:
    """A case's own docstrings speak of the fault. The harness's speak of the harness."""
    doc = "" if is_ours(scope.module.__name__) else ast.get_docstring(node) or ""
    return [Remark(line) for line in doc.splitlines()]


def _pairs(target: ast.expr, value: ast.expr) -> list[tuple[ast.expr, ast.expr]]:
    if not isinstance(target, ast.Tuple) or not isinstance(value, ast.Tuple):
        return []
    starred = any(isinstance(each, ast.Starred) for each in target.elts + value.elts)
    fits = not starred and len(target.elts) == len(value.elts)
    return list(zip(target.elts, value.elts, strict=True)) if fits else []


def _can_be_taken_in_turn(pairs: list[tuple[ast.expr, ast.expr]], read: list[list[str]]) -> bool:
    """Not so in `a, b = b, a`."""
    written = [{n.id for n in walk(each) if isinstance(n, ast.Name)} for each, _ in pairs]
    return not any(
        names & set(later) for index, names in enumerate(written) for later in read[index + 1 :]
    )
