"""Puts a script together: imports, the definitions that are left, and the form's body."""

import ast
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from inspect import isfunction
from sys import modules
from typing import Any

from ampsuite.runner.scripts.flatten.fields import VariesError
from ampsuite.runner.scripts.flatten.inlining import Callee
from ampsuite.runner.scripts.flatten.lowering import Lowerer
from ampsuite.runner.scripts.flatten.naming import name_variables
from ampsuite.runner.scripts.flatten.nodes import Remark, dotted, load, store
from ampsuite.runner.scripts.flatten.printing import import_lines, printed
from ampsuite.runner.scripts.flatten.pruning import prune
from ampsuite.runner.scripts.flatten.rewriting import RUN, Scope
from ampsuite.runner.scripts.flatten.setting import CPU_SCALER, Setting
from ampsuite.runner.scripts.flatten.source import (
    CannotFlattenError,
    Definition,
    loads,
    outline,
    references,
    resolve,
    walk,
)

_OLD_SCALER = "torch.cuda.amp.GradScaler"


@dataclass(frozen=True)
class Flat:
    code: str
    needs_release: str  # the first that has every name in it, or "0"


def flatten(form: Callable[..., Any], setting: Setting, beside: Sequence[Any] = ()) -> Flat:
    """The same helpers are inlined as in the forms `beside` it, so that their scripts compare."""
    counts: Counter[Definition] = Counter()
    for each in (form, *beside):
        counts |= references(_definition(each))
    varying: set[str] = set()
    while True:
        try:
            return _Program(counts, setting, varying).write(_definition(form))
        except VariesError as error:
            varying.add(str(error))


def _definition(form: Any) -> Definition:
    module = modules.get(form.__module__) if isfunction(form) else None
    found = resolve(module, form.__name__) if module else None
    if not isinstance(found, Definition) or getattr(module, form.__name__) is not form:
        raise CannotFlattenError("the form is no plain function of its file")
    return found


def _constants_first(definitions: list[ast.stmt]) -> list[ast.stmt]:
    """Those that use no function or class of the script's read best at the top."""
    constants: list[ast.stmt] = []
    others: list[ast.stmt] = []
    later: set[str] = set()
    for each in definitions:
        if isinstance(each, ast.Assign) and later.isdisjoint(loads(each)):
            constants.append(each)
        else:
            others.append(each)
            later.add(
                dotted(each.targets[0])
                if isinstance(each, ast.Assign)
                else getattr(each, "name", "")
            )
    return constants + others


class _Program(Lowerer):
    _written: frozenset[str] = frozenset()  # the definitions that the script already has
    _first_step: tuple[ast.stmt, ast.expr | None] | None = None  # its print, and what is trained

    def write(self, form: Definition) -> Flat:
        prologue, body = self.prologue(), self._body(form)
        definitions = self._definitions_for(body, [])
        seeds: list[ast.stmt] = [ast.Expr(self.plain("torch.manual_seed(0)"))]
        called = {dotted(n.func) for n in walk(*definitions, *body) if isinstance(n, ast.Call)}
        if any(name.startswith("random.") for name in called - {"random.Random"}):
            seeds.append(ast.Expr(self.plain("random.seed(0)")))
        if self.setting.shim and not self.has(CPU_SCALER) and _OLD_SCALER in called:
            body = self._under_the_shim(body)
            definitions = self._definitions_for(body, definitions)
        if self.rank:
            body = self._in_two_ranks(self.rank, seeds + body)
        else:
            prologue += seeds
        statements = [*prologue, Remark(""), *_constants_first(definitions), *body]
        statements, used = prune(statements, self.folded_attributes)
        if RUN in used:
            raise CannotFlattenError("`run` is handed to code that is not the case's")
        imports = [each for name in used & self.imports.keys() for each in self.imports[name]]
        if len({(i.name, i.member and i.module, i.member) for i in imports}) > len(
            {i.name for i in imports}
        ):
            raise CannotFlattenError("two imports have one name")
        name_variables(statements)
        return Flat(
            "\n".join([*import_lines(imports), *printed(statements), ""]), self.needs_release
        )

    def _body(self, form: Definition) -> list[ast.stmt]:
        if not isinstance(form.node, ast.FunctionDef) or form.node.decorator_list:
            raise CannotFlattenError("the form is decorated")
        shape = outline(form.node)
        home = Scope(form.module, {})
        arguments = self.arguments(Callee(form.node, home, 1), ast.Call(load(""), [load(RUN)], []))
        if not arguments or (self.setting.trains and not shape.is_generator):
            raise CannotFlattenError("the form is no generator of one argument")

        def on_return(value: ast.expr, scope: Scope) -> None:
            raise CannotFlattenError("the form returns early")

        with self.nested(branch=False) as body:
            scope = self.enter(form.node, home)
            scope.on_return, scope.on_yield = on_return, self._print_step
            self.pass_arguments(arguments, scope)
            self.out += map(Remark, shape.doc.splitlines())
            self.statements(shape.body, scope)
            if not self.setting.trains:
                self.say("print('every check holds')")
            elif self.setting.shows_weights:
                self._print_how_far_the_weights_moved()
        return body

    def _print_step(self, loss: ast.expr) -> None:
        if isinstance(loss, ast.Call) and dotted(loss.func).endswith(".detach"):
            loss = getattr(loss.func, "value", loss)
        loss = self.named(loss, "loss")
        parts: list[str | tuple[ast.expr, str]] = ["loss ", (self.plain("a.item()", a=loss), ".4g")]
        if self.scaler:
            parts += [", scale ", (self.plain("a.get_scale()", a=self.scaler), "g")]
        self.show(*parts)
        self._first_step = self._first_step or (self.out[-1], self.tracked)

    def _print_how_far_the_weights_moved(self) -> None:
        step, tracked = self._first_step or (None, None)
        if tracked is None or self.tracked is None or dotted(tracked) != dotted(self.tracked):
            return
        loop = next(n for n, each in enumerate(self.out) if step in walk(each))
        made = [
            ast.unparse(each.value)
            for each in self.out[:loop]
            if isinstance(each, ast.Assign) and dotted(each.targets[0]) == dotted(tracked)
        ]
        if not made:
            return
        is_tensor = "requires_grad" in made[-1] or "Parameter(" in made[-1]
        weights = "a" if is_tensor else "parameters_to_vector(a.parameters())"
        before = self.variable("before")
        start = self.plain(f"{weights}.detach()" + ".clone()" * is_tensor, a=tracked)
        self.out.insert(loop, ast.Assign([store(before)], start))
        distance = self.plain(f"{weights}.dist(b)", a=tracked, b=load(before))
        self.show("the weights moved by ", (self.named(distance, "moved"), ".4g"))

    def _under_the_shim(self, body: list[ast.stmt]) -> list[ast.stmt]:
        self.under_way = True
        shim = self.plain("scaler_shim() if run.device == 'cpu' else contextlib.nullcontext()")
        return [ast.With([ast.withitem(shim, None)], body)]

    def _in_two_ranks(self, rank: ast.Name, body: list[ast.stmt]) -> list[ast.stmt]:
        names = {name: load(self.variable(name)) for name in ("main", "folder")} | {"rank": rank}
        start, stop, folder, spawn = (
            self.plain(template, **names)
            for template in (
                "torch.distributed.init_process_group("
                "'gloo', f'file://{folder}/store', rank=rank, world_size=2)",
                "torch.distributed.destroy_process_group()",
                "tempfile.TemporaryDirectory()",
                "torch.multiprocessing.spawn(main, (folder,), nprocs=2)",
            )
        )
        parameters = [ast.arg(names[name].id) for name in ("rank", "folder")]
        signature = ast.arguments([], parameters, None, [], [], None, [])
        body = [ast.Expr(start), *body, ast.Expr(stop)]
        launch = ast.With([ast.withitem(folder, store(names["folder"].id))], [ast.Expr(spawn)])
        return [
            ast.FunctionDef(names["main"].id, signature, body, []),
            ast.If(self.plain("__name__ == '__main__'"), [launch], []),
        ]

    def _definitions_for(self, body: list[ast.stmt], written: list[ast.stmt]) -> list[ast.stmt]:
        """Adds those that are not yet written, each after the ones that it uses."""
        for name in loads(*body):
            if name in self.definitions and name not in self._written:
                self._written |= {name}
                made = self._written_out(name, self.definitions[name])
                written = [*self._definitions_for([made], written), made]
        return written

    def _written_out(self, name: str, found: Definition) -> ast.stmt:
        scope, self.under_way = Scope(found.module, {}), True
        if isinstance(found.node, ast.expr):
            return ast.Assign([store(name)], self.expression(found.node, scope))
        return self.define(name, found.node, scope)
