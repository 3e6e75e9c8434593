"""Writes a helper's body where it is called, if that makes the script simpler."""

import ast
import builtins
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from ampsuite.runner.scripts.flatten.folding import fold, spliced, spliced_keywords
from ampsuite.runner.scripts.flatten.nodes import (
    MARK,
    Remark,
    base_name,
    dotted,
    is_harmless_call,
    is_path,
    load,
    store,
)
from ampsuite.runner.scripts.flatten.rewriting import RUN, Rewriter, Scope
from ampsuite.runner.scripts.flatten.source import (
    CannotFlattenError,
    Definition,
    Function,
    is_ours,
    loads,
    outline,
    walk,
)

_SHORT = 48  # characters of an expression that may be written out more than once
_LONG = 12  # statements of a function that is clearer under its name than inside a loop

Arguments = dict[str, ast.expr]
OnYield = Callable[[ast.expr], None]


class _StaysACallError(Exception):
    pass


@dataclass(frozen=True)
class Callee:
    node: Function
    scope: Scope  # where it was defined
    named: int  # how often the source names it


class Inliner(Rewriter):
    def __init__(self, references: Counter[Definition]) -> None:
        super().__init__()
        self.references = references
        self._open: list[Function] = []

    def callee(self, function: ast.expr) -> Callee | None:
        key = function if isinstance(function, ast.Lambda) else dotted(function)
        if key in self.closures:
            node, scope = self.closures[key]
            if isinstance(node, ast.FunctionDef) and scope.function:
                return Callee(node, scope, outline(scope.function).loads[node.name])
            return Callee(node, scope, 1)
        found = self.definitions.get(dotted(function))
        if found and isinstance(found.node, ast.FunctionDef):
            return Callee(found.node, Scope(found.module, {}), self.references[found])
        return None

    def call(self, node: ast.Call, scope: Scope, target: ast.expr | None = None) -> ast.expr | None:
        under_way = self.under_way
        return self.finish_call(self.rewritten(node, scope), under_way, target)

    def rewritten(self, node: ast.Call, scope: Scope) -> ast.Call:
        made = self.copy(node, scope)
        return ast.Call(made.func, spliced(made.args), spliced_keywords(made.keywords))

    def finish_call(
        self, call: ast.Call, under_way: bool, target: ast.expr | None
    ) -> ast.expr | None:
        """`under_way` is as it was before the call's own arguments."""
        callee = self.callee(call.func)
        if callee and self._is_worth_inlining(callee):
            try:
                return self.inline(callee, call, under_way, target)
            except _StaysACallError:
                pass
        self.under_way |= not is_harmless_call(call)
        return fold(self._without_run(call))

    def _is_worth_inlining(self, callee: Callee) -> bool:
        shape = outline(callee.node)
        if shape.is_generator:
            return False
        if shape.expression is None:
            return callee.named <= 1
        return callee.named <= 1 or len(ast.unparse(shape.expression)) <= _SHORT

    def takes_run(self, function: ast.expr) -> bool:
        callee = self.callee(function)
        return callee is not None and any(each.arg == "run" for each in callee.node.args.args)

    def _without_run(self, call: ast.Call) -> ast.Call:
        """A function that stays has lost that parameter. So has `f` in `partial(f, run)`."""
        args = [each for each in call.args if dotted(each) != RUN]
        keywords = [each for each in call.keywords if dotted(each.value) != RUN]
        if len(args) + len(keywords) < len(call.args) + len(call.keywords):
            if any(map(self.takes_run, [call.func, *args[:1]])):
                return ast.Call(call.func, args, keywords)
        elif self.takes_run(call.func):
            raise CannotFlattenError("a parameter named `run` is given something else")
        return call

    # Generators

    def statement(self, node: ast.stmt, scope: Scope) -> None:
        match node:
            case ast.Expr(ast.Yield(ast.expr() as value)) if scope.on_yield:
                scope.on_yield(self.expression(value, scope))
            case ast.Expr(ast.YieldFrom(steps)) if scope.on_yield:
                self.unroll(steps, scope, scope.on_yield)
            case ast.Expr(ast.Call(ast.Name("list"), [steps])) if self._generates(steps, scope):
                self.unroll(steps, scope, self._discard)
            case ast.For(target, steps, body, []) if self._can_unroll(node, scope):

                def on_yield(value: ast.expr) -> None:
                    if isinstance(target, ast.Name) and isinstance(value, ast.Name):
                        variable = dotted(scope.names[target.id])
                        if variable in self.assigned_once:
                            self.values[variable] = value
                    self.bind(self.expression(target, scope), value, scope)
                    self.statements(body, scope)

                self.unroll(steps, scope, on_yield)
            case _:
                super().statement(node, scope)

    def _discard(self, value: ast.expr) -> None:
        if not isinstance(value, ast.Name):
            self.out.append(ast.Expr(value))

    def _generates(self, node: ast.expr, scope: Scope) -> bool:
        if not isinstance(node, ast.Call) or not isinstance(node.func, ast.Name):
            return False
        callee = self.callee(self.name(node.func, scope))
        return callee is not None and outline(callee.node).is_generator

    def _can_unroll(self, loop: ast.For, scope: Scope) -> bool:
        """The loop's body has to run in the place of each `yield`, and disturb nothing there."""
        if not scope.on_return or not self._generates(loop.iter, scope):
            return False
        inside = walk(*loop.body)
        written = {n.id for n in inside if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
        jumps = any(isinstance(each, ast.Break | ast.Continue | ast.Return) for each in inside)
        return not jumps and not written & set(loads(loop.iter))

    def unroll(self, steps: ast.expr, scope: Scope, on_yield: OnYield) -> None:
        """Writes a generator's body, with `on_yield` for its yields; or else a loop over it."""
        if isinstance(steps, ast.Call) and self._generates(steps, scope):
            call = self.rewritten(steps, scope)
            callee = self.callee(call.func)
            assert callee
            try:
                self.inline(callee, call, False, None, on_yield)
                return
            except _StaysACallError:
                items: ast.expr = self._without_run(call)
        else:
            items = self.expression(steps, scope)
        loss = self.variable("loss")
        with self.nested(loop=True) as body:
            on_yield(load(loss))
        self.out.append(ast.For(store(loss), items, body, []))

    # One call

    def inline(
        self,
        callee: Callee,
        call: ast.Call,
        under_way: bool,
        target: ast.expr | None,
        on_yield: OnYield | None = None,
    ) -> ast.expr | None:
        shape = outline(callee.node)
        arguments = self.arguments(callee, call)
        # In a loop, each call's closures need variables of their own.
        shares = self.loops and shape.has_closures and shape.expression is None
        decorated = getattr(callee.node, "decorator_list", None)
        if arguments is None or shares or decorated or callee.node in self._open:
            raise _StaysACallError
        result: ast.expr | None = ast.Constant(None)

        def on_return(value: ast.expr, scope: Scope) -> None:
            nonlocal result
            if self.branches != scope.branches:
                raise _StaysACallError
            if target is not None:
                self.assign(target, value, scope)
                result = None
            elif self.out is body:
                self.under_way |= under_way
                result = self.expression(value, scope)
            else:  # inside a `with`, where it has to be worked out
                result = load(self.variable("result"))
                self.assign(store(result.id), value, scope)

        self._open.append(callee.node)
        try:
            with self.nested(branch=False) as body:
                scope = self.enter(callee.node, callee.scope)
                scope.on_return, scope.on_yield = on_return, on_yield
                self._return_in_place(scope, target, call)
                self.pass_arguments(arguments, scope)
                self.statements(shape.body, scope)
        finally:
            self._open.pop()
        is_long = (
            self.loops
            and not on_yield
            and sum(isinstance(n, ast.stmt) for n in walk(*body)) > _LONG
        )
        if is_long or (body and under_way):
            self.under_way = True
            raise _StaysACallError
        if len(body) > 1 and not is_ours(callee.scope.module.__name__):
            body[:0] = map(Remark, shape.doc.splitlines())
        self.out += body
        self.under_way = under_way or (self.under_way and not isinstance(result, ast.Name))
        return result

    def arguments(self, callee: Callee, call: ast.Call, skip: int = 0) -> Arguments | None:
        """By parameter, in the order of the call. None where that cannot be told."""
        signature = callee.node.args
        if any(isinstance(a, ast.Starred) for a in call.args) or not all(
            keyword.arg for keyword in call.keywords
        ):
            return None
        plain = [each.arg for each in signature.posonlyargs + signature.args][skip:]
        named = [each.arg for each in signature.kwonlyargs]
        found = dict(zip(plain, call.args, strict=False))
        more, others = call.args[len(plain) :], ast.Dict([], [])
        if signature.vararg:
            found[signature.vararg.arg] = ast.Tuple(more, ast.Load())
        for keyword in call.keywords:
            if keyword.arg in plain + named and keyword.arg not in found:
                found[str(keyword.arg)] = keyword.value
            else:
                others.keys.append(ast.Constant(keyword.arg))
                others.values.append(keyword.value)
        if signature.kwarg:
            found[signature.kwarg.arg] = others
        defaults = dict(zip(plain[::-1], signature.defaults[::-1], strict=False))
        for name, default in (
            defaults | dict(zip(named, signature.kw_defaults, strict=True))
        ).items():
            if default is not None and name not in found:
                found[name] = self.expression(default, callee.scope)
                if not self.is_static(found[name]):
                    return None
        too_many = (more and not signature.vararg) or (others.keys and not signature.kwarg)
        return None if too_many or not found.keys() >= {*plain, *named} else found

    def pass_arguments(self, arguments: Arguments, scope: Scope) -> None:
        """Each is written in its parameter's place where that is safe, and else assigned to it."""
        assert scope.function
        shape, signature = outline(scope.function), scope.function.args
        bundles = {each.arg for each in (signature.vararg, signature.kwarg) if each}
        values = [v for name, a in arguments.items() for v in _parts(a, name in bundles)]
        costly = [each for each in values if not self.is_static(each) and not is_path(each)]

        def passed(name: str, value: ast.expr) -> ast.expr:
            if self.is_static(value):
                return value
            if isinstance(value, ast.Name) and (
                name not in shape.captured or value.id in self.assigned_once
            ):
                return value
            once = shape.loads[name] == 1 and name not in shape.captured
            read_later = shape.has_closures and name in shape.captured
            is_brief = (
                is_path(value) and (shape.expression or len(walk(value)) < 4) and not read_later
            )
            if shape.size == 1 and (is_brief or (once and len(costly) == 1)):
                return value
            if once and (is_path(value) or _is_a_slice_of_batches(value)):
                return value
            variable = self.variable(_name_for(value, name) if name in bundles else name)
            self.bind(store(variable), value, scope)
            return load(variable)

        for name, value in arguments.items():
            if name in shape.stores or (name in bundles and _is_changed(scope.function, name)):
                scope.names[name] = load(self.variable(name, once=False))
                self.bind(store(dotted(scope.names[name])), value, scope)
            elif name in bundles:
                parts = _parts(value, True)
                parts[:] = [passed(name, each) for each in parts]
                scope.names[name] = value
            else:
                scope.names[name] = passed(name, value)

    def _return_in_place(self, scope: Scope, target: ast.expr | None, call: ast.Call) -> None:
        """A variable that is returned becomes the caller's own, so that no copy is needed."""
        assert scope.function
        shape = outline(scope.function)
        last = shape.body[-1] if shape.body else None
        if not isinstance(last, ast.Return) or last.value is None or target is None:
            return
        pairs = [(target, last.value)]
        if isinstance(target, ast.Tuple) and isinstance(last.value, ast.Tuple):
            pairs = list(zip(target.elts, last.value.elts, strict=False))
        for theirs, ours in pairs:
            name = dotted(self.unwrapped(ours))
            if not isinstance(theirs, ast.Name) or name not in shape.stores:
                continue
            is_new = theirs.id in self.assigned_once or name not in shape.captured
            if is_new and theirs.id not in loads(call) and base_name(theirs.id) != "_":
                scope.names[name] = load(theirs.id)
                if shape.stores[name] > 1:
                    self.assigned_once.discard(theirs.id)


def _parts(value: ast.expr, is_bundle: bool) -> list[ast.expr]:
    if is_bundle and isinstance(value, ast.Tuple | ast.Dict):
        return value.elts if isinstance(value, ast.Tuple) else value.values
    return [value]


def _is_a_slice_of_batches(node: ast.expr) -> bool:
    is_slice = isinstance(node, ast.Call) and dotted(node.func) == "islice"
    return is_slice and not any(isinstance(each, ast.Call) for each in walk(node)[1:])


def _is_changed(function: Function, bundle: str) -> bool:
    """As `options.pop(...)` or `options[key] = ...` may."""
    owners = (n.value for n in walk(function) if isinstance(n, ast.Attribute | ast.Subscript))
    return any(dotted(each) == bundle for each in owners)


def _name_for(value: ast.expr, otherwise: str) -> str:
    """`batch_norm1d` for an `nn.BatchNorm1d(32)`."""
    called = dotted(value.func).rpartition(".")[2] if isinstance(value, ast.Call) else ""
    if not called[:1].isupper():
        return otherwise
    name = re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", "_", called.partition(MARK)[0]).lower()
    return name if not hasattr(builtins, name) else otherwise
