"""Rewrites each call on `run` into the plain torch, the print or the assert that it stands for."""

import ast
import re

import torch

from ampsuite.case.run import FIRST_SCALE, closeness
from ampsuite.runner.scripts.flatten.fields import FieldFolder
from ampsuite.runner.scripts.flatten.folding import truth
from ampsuite.runner.scripts.flatten.nodes import (
    DTYPE,
    UNKNOWN,
    base_name,
    constant,
    dotted,
    is_path,
    load,
    store,
)
from ampsuite.runner.scripts.flatten.rewriting import RUN, Scope
from ampsuite.runner.scripts.flatten.source import CannotFlattenError, walk

_GIVES_NO_TENSOR = re.compile(
    r"len|type|set|tuple|int|float|bool|any|all|hasattr|.*\.(item|tolist|get_\w+|is_\w+|equal)"
)


def _method_of_run(node: ast.expr, scope: Scope) -> str:
    if not isinstance(node, ast.Attribute):
        return ""
    owner = dotted(node.value)
    found = scope.attributes.get("run") if owner == "self.run" else scope.names.get(owner)
    return node.attr if found is not None and dotted(found) == RUN else ""


def _holds_no_tensor(node: ast.expr) -> bool:
    """Then `==` compares it. False where its text does not tell."""
    match node:
        case ast.Constant() | ast.Compare() | ast.Set() | ast.Attribute(attr="dtype"):
            return True
        case ast.List(parts) | ast.Tuple(parts):
            return not parts or any(map(_holds_no_tensor, parts))
        case ast.Dict(keys=[]):
            return True
        case ast.Name(name):
            return base_name(name).endswith("dtype")
        case ast.BinOp(ast.BinOp() as left, ast.Add(), right):
            return _holds_no_tensor(left) or _holds_no_tensor(right)
        case ast.BinOp(ast.List() as part) | ast.ListComp(part) | ast.IfExp(body=part):
            return _holds_no_tensor(part)
        case ast.Call(function):
            return bool(_GIVES_NO_TENSOR.fullmatch(dotted(function)))
    return bool(DTYPE.fullmatch(dotted(node)))


class Lowerer(FieldFolder):
    scaler: ast.expr | None = None  # the last that was made
    tracked: ast.expr | None = None

    def say(self, template: str, /, **parts: ast.expr) -> None:
        self.out.append(ast.Expr(self.plain(template, **parts)))

    def show(self, *parts: str | tuple[ast.expr, str]) -> None:
        """Prints text, and values in their formats."""
        if self.setting.ranks:
            parts = ("rank ", (self.plain("torch.distributed.get_rank()"), ""), ": ", *parts)
        values: list[ast.expr] = [
            ast.Constant(part)
            if isinstance(part, str)
            else ast.FormattedValue(part[0], -1, ast.Constant(part[1]) if part[1] else None)
            for part in parts
        ]
        self.out.append(ast.Expr(ast.Call(load("print"), [ast.JoinedStr(values)], [])))

    def bind(self, target: ast.expr, value: ast.expr, scope: Scope) -> None:
        match target, value:
            case ast.Subscript(ast.Attribute(ast.Name(owner), "facts"), key), _ if owner == RUN:
                return self.say("print(key, value)", key=key, value=value)
            case ast.Name(name), ast.Call(function) if dotted(function).endswith("GradScaler"):
                if not self.functions:
                    self.scaler = load(name)
        return super().bind(target, value, scope)

    def statement(self, node: ast.stmt, scope: Scope) -> None:
        match node:
            case ast.For(ast.Tuple([first, ast.Starred(ast.Name(rest))]), items, body, orelse):
                if names := self._targets_of_the_shared_loop(scope):
                    scope.names |= {name: load(self.variable(name)) for name in names}
                    scope.names[rest] = ast.Tuple([scope.names[n] for n in names], ast.Load())
                    each = [first, *(ast.Name(name, ast.Store()) for name in names)]
                    node = ast.For(ast.Tuple(each, ast.Store()), items, body, orelse)
        super().statement(node, scope)

    def _targets_of_the_shared_loop(self, scope: Scope) -> list[str]:
        """`for x, *targets` becomes `for x, y`, where the criterion tells how many it takes."""
        if scope.module.__name__ != "ampsuite.models.loop":
            return []
        criterion = scope.names["criterion"]
        if dotted(criterion).rpartition(".")[2] in ("mse_loss", "cross_entropy"):
            return ["y"]
        callee = self.callee(criterion)
        if not callee or callee.node.args.vararg:
            return []
        parameters = callee.node.args
        return ["y", *(p.arg for p in parameters.args[2 : -len(parameters.defaults) or None])]

    def unwrapped(self, node: ast.expr) -> ast.expr:
        is_tracked = isinstance(node, ast.Call) and dotted(node.func) == "run.track"
        return node.args[0] if isinstance(node, ast.Call) and is_tracked and node.args else node

    def finish_call(
        self, call: ast.Call, under_way: bool, target: ast.expr | None
    ) -> ast.expr | None:
        if self.harness_function(call.func) != "asking_about_gpu":
            return super().finish_call(call, under_way, target)
        if self.setting.card is None:
            return self.plain("contextlib.nullcontext()")
        profile = f"answering_as({self.setting.card.name!r}, {self.setting.card.capability})"
        real = "contextlib.nullcontext() if torch.cuda.is_available() else "
        return self.plain(real * self.setting.any_gpu + profile)

    def call(self, node: ast.Call, scope: Scope, target: ast.expr | None = None) -> ast.expr | None:
        name = _method_of_run(node.func, scope)
        if not name:
            return super().call(node, scope, target)
        if name == "track" and node.args:
            return self._track(node.args[0], scope, target)
        under_way = self.under_way
        call = self.rewritten(ast.Call(load("print"), node.args, node.keywords), scope)
        method, start = getattr(self, f"run_{name}", None), len(self.out)
        if method is None:
            raise CannotFlattenError(f"run.{name}() has no plain form")
        after_the_arguments, self.under_way = self.under_way, under_way
        # `**` stands for the name of options that are passed on as a whole.
        made = method(*call.args, **{each.arg or "**": each.value for each in call.keywords})
        self.under_way = after_the_arguments
        if under_way and len(self.out) > start and made is None:
            match self.out[start:]:
                case [ast.Expr(value)]:  # a print can stay where it is
                    self.out.pop()
                    return value
            raise CannotFlattenError(f"run.{name}() is part of an expression")
        return made or ast.Constant(None)

    def _track(self, source: ast.expr, scope: Scope, target: ast.expr | None) -> ast.expr | None:
        made = None
        if isinstance(source, ast.Starred):
            self.tracked = None
            if target:
                raise CannotFlattenError("the first of several tracked things is used")
            return ast.Constant(None)
        if isinstance(target, ast.Name):
            self.assign(target, source, scope)
            tracked = self.values.get(target.id) or load(target.id)
        else:
            tracked = made = self.expression(source, scope)
        if not self.functions:
            self.tracked = tracked if isinstance(tracked, ast.Name) else None
        return made

    def _with_options(self, call: ast.expr, options: dict[str, ast.expr]) -> ast.expr:
        assert isinstance(call, ast.Call)
        if "**" in options and call.keywords:
            defaults = ast.Dict(
                [ast.Constant(k.arg) for k in call.keywords], [k.value for k in call.keywords]
            )
            call.keywords, options["**"] = [], ast.BinOp(defaults, ast.BitOr(), options["**"])
        call.keywords += [ast.keyword(None if k == "**" else k, v) for k, v in options.items()]
        return call

    # One method for each of `Run`'s

    def run_autocast(self, dtype: ast.expr | None = None, **options: ast.expr) -> ast.expr:
        usual = self.plain("run.dtype")
        if constant(usual) == "torch.float32":
            return self.plain("contextlib.nullcontext()")
        if "dtype" in self.varying and "enabled" not in options:
            options["enabled"] = self.plain("run.dtype != torch.float32")
        if dtype is None or constant(dtype) is None:
            dtype = usual
        if truth(options.get("enabled", ast.Constant(True))):
            options.pop("enabled", None)
        call = self.plain("torch.autocast(run.device, dtype=dtype)", dtype=dtype)
        return self._with_options(call, options)

    def run_scaler(self, **options: ast.expr) -> ast.expr:
        enabled = options.pop("enabled", None) or self.plain("run.scaling")
        starts = truth(enabled) is not False and "init_scale" not in options
        call = self.plain(f"grad_scaler(run.device{f', init_scale={FIRST_SCALE}' * starts})")
        return self._with_options(call, options | ({} if truth(enabled) else {"enabled": enabled}))

    def run_drop_amp(self) -> None:
        self.set_field("dtype", self.plain("torch.float32"))
        self.set_field("scaling", ast.Constant(False))

    def run_batches(self, *columns: ast.expr, size: ast.expr | None = None) -> ast.expr:
        size = size or ast.Constant(32)
        if any(isinstance(each, ast.Starred) for each in columns):
            parts = "*(each.to(run.device).split(size) for each in c0)"
            only = columns[0] if len(columns) == 1 else None
            whole = (
                only.value if isinstance(only, ast.Starred) else ast.Tuple([*columns], ast.Load())
            )
            columns = (whole,)
        else:
            if not self.under_way and not all(map(is_path, columns)):
                names = ["inputs", "targets", *["extras"] * len(columns)]
                columns = tuple(map(self.named, columns, names))
            parts = ", ".join(f"c{n}.to(run.device).split(size)" for n in range(len(columns)))
        named = {f"c{n}": each for n, each in enumerate(columns)}
        return self.plain(f"islice(cycle(zip({parts})), run.steps)", size=size, **named)

    def named(self, value: ast.expr, name: str) -> ast.expr:
        if is_path(value):
            return value
        variable = self.variable(name)
        self.out.append(ast.Assign([store(variable)], value))
        return load(variable)

    def run_note(self, **measured: ast.expr) -> None:
        for name, value in measured.items():
            label = name.replace("_", " ") + ":"
            texts = (each for each in walk(value) if isinstance(each, ast.Constant))
            if any(isinstance(each.value, str) for each in texts):
                self.say("print(label, value)", label=ast.Constant(label), value=value)
            else:
                self.show(f"{label} ", (value, ""))

    def run_check(
        self,
        what: ast.expr,
        actual: ast.expr,
        expected: ast.expr,
        rtol: ast.expr | None = None,
        atol: ast.expr | None = None,
    ) -> None:
        parts = {"what": what, "a": actual, "b": expected}
        if rtol or atol:
            given = {name: each for name, each in (("rtol", rtol), ("atol", atol)) if each}
            tolerances = "".join(f"{name}={name}, " for name in given)
            self.say(f"assert_close(a, b, {tolerances}msg=what)", **parts, **given)
        elif constant(expected) is True:
            self.out.append(ast.Assert(actual, what))
        elif constant(expected) is False:
            self.out.append(ast.Assert(ast.UnaryOp(ast.Not(), actual), what))
        elif (
            constant(expected) is not UNKNOWN
            or _holds_no_tensor(actual)
            or _holds_no_tensor(expected)
        ):
            self.out.append(ast.Assert(ast.Compare(actual, [ast.Eq()], [expected]), what))
        else:
            self.say("assert_close(a, b, msg=what)", **parts)

    def run_check_close(self, what: ast.expr, actual: ast.expr, expected: ast.expr) -> None:
        dtype = constant(self.plain("run.dtype"))
        dtype = torch.bfloat16 if dtype is UNKNOWN else getattr(torch, dtype.partition(".")[2])
        template = f"relative_error(a, b) < {closeness(dtype):.2g}"
        self.out.append(ast.Assert(self.plain(template, a=actual, b=expected), what))

    def run_refuses(self, what: ast.expr, *rest: ast.expr, **named: ast.expr) -> ast.expr:
        expected = ast.Tuple(
            [*rest, *(named[k] for k in ("kind", "text") if k in named)], ast.Load()
        )
        return self.plain("TestCase().assertRaisesRegex(*expected)", expected=expected)
