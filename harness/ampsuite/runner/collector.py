"""The workers' half of the plugin: finds the cases, chooses among them, and plans the run."""

import atexit
import difflib
import gc
import os
import re
import sys
from collections.abc import Generator
from dataclasses import replace
from pathlib import Path

import pytest

from ampsuite.common.paths import cases_root, is_built_in, is_private, own_folder, project_root
from ampsuite.runner import environment
from ampsuite.runner.items import (
    TIME_LIMIT_S,
    Bench,
    CaseFile,
    CaseItem,
    TrialItem,
    UnloadableItem,
    as_json,
)
from ampsuite.runner.plan import Plan, save_plan

SLOW_TIME_LIMIT_S = 900
_TORCHS_LIBRARIES = {"torchvision", "torchaudio"}  # a broken one means a broken environment


def among_cases(config: pytest.Config, path: Path) -> bool:
    """`ampsuite run` is given nothing else. Bare pytest also runs ordinary tests."""
    if config.getini("ampsuite_installed") or is_built_in(path) or own_folder(path):
        return True
    inside = path.relative_to(config.rootpath) if path.is_relative_to(config.rootpath) else path
    return "cases" in inside.parts


def _short_name(config: pytest.Config, path: Path) -> str:
    folder = own_folder(path)
    roots = [cases_root().parent, project_root(folder) if folder else config.invocation_params.dir]
    return next((path.relative_to(r) for r in roots if path.is_relative_to(r)), path).as_posix()


class Collector:
    def __init__(self, bench: Bench, scratch: Path) -> None:
        self.bench, self.scratch = bench, scratch
        self.saw_cases = False
        self.too_slow: list[str] = []
        self.problem: str | None = None

    @pytest.hookimpl(wrapper=True)
    def pytest_collection(self) -> Generator[None, object, object]:
        """Keeps the garbage collector from walking, again and again, what torch imports."""
        gc.disable()
        try:
            return (yield)
        finally:
            if self.saw_cases:
                gc.freeze()
                atexit.register(gc.unfreeze)  # triton reports frozen objects as leaks
            gc.enable()

    @pytest.hookimpl(tryfirst=True)
    def pytest_ignore_collect(self, collection_path: Path, config: pytest.Config) -> bool | None:
        if not among_cases(config, collection_path):
            return None
        if is_private(collection_path):
            return True
        # pytest would pass over a family of this name without a word.
        return False if collection_path.name in ("build", "dist") else None

    @pytest.hookimpl(tryfirst=True)
    def pytest_collect_directory(self, path: Path, parent: pytest.Collector) -> pytest.Dir | None:
        """Never a package, whose __init__.py pytest would import for itself."""
        return (
            pytest.Dir.from_parent(parent, path=path) if among_cases(parent.config, path) else None
        )

    @pytest.hookimpl(wrapper=True)
    def pytest_collect_file(
        self, file_path: Path, parent: pytest.Collector
    ) -> Generator[None, list[pytest.Collector], list[pytest.Collector]]:
        others = yield
        if file_path.suffix != ".py" or not among_cases(parent.config, file_path):
            return others
        if not self.saw_cases:
            self.saw_cases = True
            # The models are tiny, so a second thread would only contend with the other workers.
            os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"
            self.problem = environment.import_problem([])
        if self.problem:
            return []
        name = _short_name(parent.config, file_path)
        return [CaseFile.from_parent(parent, path=file_path, nodeid=name, bench=self.bench)]

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(
        self, config: pytest.Config, items: list[pytest.Item]
    ) -> Generator[None, None, None]:
        found = [item for item in items if isinstance(item, CaseItem)]
        usage_error = None if self.problem else self._select(config, items)
        # Nobody knows the causes or marks of a case that did not import, so no filter drops it.
        unloadable = [item for item in items if isinstance(item, UnloadableItem)]
        items[:] = [item for item in items if item not in unloadable]
        yield  # -k and -m make their choice here
        items += unloadable
        ours = [item for item in items if isinstance(item, CaseItem)]
        if not self.saw_cases or (items and not ours):
            return
        plan = self._plan(ours)
        for word in _idle_words(config.option.keyword, found):
            usage_error = usage_error or f"no case matches {word!r} of -k"
        plan.usage_error = None if plan.problem else usage_error
        if plan.problem or plan.usage_error:
            items.clear()
        # Side by side, rank scenarios go to one worker and share its two processes.
        items.sort(key=lambda item: item.get_closest_marker("ranks") is None)
        for item in ours:
            self._limit_time(config, item)
        save_plan(plan, self.scratch)

    def _select(self, config: pytest.Config, items: list[pytest.Item]) -> str | None:
        wanted = set(config.option.case)
        slow = config.option.slow or "slow" in config.option.markexpr
        known, dropped = set(), []
        for item in (item for item in items if isinstance(item, CaseItem)):
            planned = item.planned
            names = {planned.id, planned.case}
            if isinstance(item, UnloadableItem):
                case = planned.case.partition(" ")[0]
                names |= {name for name in wanted if name.partition("[")[0] == case}
            known |= names
            too_slow = item.get_closest_marker("slow") and not slow and planned.id not in wanted
            if too_slow:
                self.too_slow.append(planned.id)
            if too_slow or (wanted and not wanted & names):
                dropped.append(item)
        config.hook.pytest_deselected(items=dropped)
        items[:] = [item for item in items if item not in dropped]
        for name in sorted(wanted - known):
            near = difflib.get_close_matches(name, known, n=3)
            hint = f"did you mean {' or '.join(near)}?" if near else "`ampsuite list` names them"
            return (
                f"no case {name!r}{' for this GPU profile' if self.bench.profiles else ''}; {hint}"
            )
        return None

    def _plan(self, items: list[CaseItem]) -> Plan:
        if self.problem:
            return Plan(environment.describe_host(self.bench.device), problem=self.problem)
        from ampsuite.case.needs import Library
        from ampsuite.runner.loading import load
        from ampsuite.runner.scripts.build import packed_scripts

        described = environment.describe_environment(self.bench.device)
        if problem := environment.missing_kernels(described):
            return Plan(described, problem=problem, problem_cause="gpu-unsupported")
        trials = [item.trial for item in items if isinstance(item, TrialItem)]
        needed = {need.name for t in trials for need in t.needs if isinstance(need, Library)}
        paths = {trial.case: trial.path for trial in trials}
        return Plan(
            described,
            {item.nodeid: item.planned for item in items},
            {
                case: replace(
                    self.bench.texts[case],
                    scripts=packed_scripts(dict.fromkeys(t for t in trials if t.case == case)),
                )
                for case in paths
            },
            [str(path) for path in paths.values() if load(path).workloads],
            [c for c, path in paths.items() if not (load(path).workloads or is_built_in(path))],
            self.too_slow,
            [f"not run, as it declares no CASE: {name}" for name in self.bench.helpers],
            problem=environment.import_problem(needed & _TORCHS_LIBRARIES),
        )

    @staticmethod
    def _limit_time(config: pytest.Config, item: pytest.Item) -> None:
        seconds = config.getoption("timeout", None)
        if seconds is None:
            slow = item.get_closest_marker("slow") or not is_built_in(item.path)  # real models
            seconds = SLOW_TIME_LIMIT_S if slow else TIME_LIMIT_S
        # Only the thread method stops a hang in C, but it ends the process, so it needs a worker.
        method = {"method": "thread"} if hasattr(config, "workerinput") else {}
        item.add_marker(pytest.mark.timeout(seconds, **method))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if isinstance(item, CaseItem) and (call.when == "call" or call.excinfo):
            message = call.excinfo.exconly() if call.excinfo else ""
            result = item.result or item.planned.result("error", self.bench.evidence, message)
            # xdist carries a report's extra attributes to the controller.
            report.ampsuite = as_json(result)  # type: ignore[attr-defined]
        return report

    def pytest_sessionfinish(self) -> None:
        if ranks := sys.modules.get("ampsuite.runner.ranks"):
            ranks.stop()


def _idle_words(expression: str, items: list[CaseItem]) -> list[str]:
    """The words that -k asks for and that no case has, which an `or` would hide."""
    words = re.findall(r"[^\s()]+", expression)
    asked = [w for before, w in zip(["", *words], words, strict=False) if before != "not"]
    known = " ".join(" ".join([*i.keywords, *i.listextrakeywords()]) for i in items).lower()
    return [w for w in asked if w not in ("and", "or", "not") and w.lower() not in known]
