"""The pytest plugin: its options, and the two halves that do the work.

Under xdist the workers collect and the controller records. Without it, one process does both.
"""

import os
import tempfile
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from ampsuite.common.gpus import parse_profiles
from ampsuite.common.paths import adopt, case_files, cases_root
from ampsuite.common.settings import case_folders, load_settings
from ampsuite.errors import UserError
from ampsuite.runner.collection import NAMED_PATHS, CollectionState, Collector
from ampsuite.runner.entry import clash_with_ours
from ampsuite.runner.machine import DriverTooOldError, Placement, host_resources, place
from ampsuite.runner.recorder import RecordBuilder, Recorder, record_old_driver, tell_the_parent
from ampsuite.runner.workers import BROKEN_ENVIRONMENT, WorkerCrashFiles, Workers

_PLACEMENT = pytest.StashKey[Placement]()
_NO_PLACE = pytest.StashKey[UserError]()  # why no device could be chosen


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("ampsuite").addoption
    add("--device", choices=("auto", "cpu", "cuda"), default="auto", help="default: CUDA if found")
    add("--gpu", metavar="P,Q", help="run what depends on the GPU against these GPU profiles")
    add("--case", action="append", default=[], metavar="ID", help="one case, or one result's id")
    add(
        "--cases", action="append", default=[], metavar="DIR", help="add a folder of your own cases"
    )
    add("--sweep", nargs="?", const="all", metavar="MODE,...", help="also look for unknown bugs")
    add("--subjects", default="", metavar="GLOB,...", help="sweep only these, or a `sample`")
    add("--slow", action="store_true", help="also run the slow scenarios")
    add("--no-throughput", action="store_true", help="record verdicts only")
    add("--no-report", action="store_true", help="write the record only")
    add("--out", metavar="DIR", help="for records and the report (default: reports)")
    add(
        "--channel",
        choices=("latest", "nightly"),
        help="the moving release that this run stands for",
    )
    label = os.environ.get("AMPSUITE_RUNNER")
    add("--runner", default=label, metavar="LABEL", help="keeps this machine's records apart")
    parser.addini("ampsuite_installed", "set by `ampsuite run`", type="bool", default=False)


def _profiles(config: pytest.Config) -> list[str]:
    return [] if config.option.gpu is None else parse_profiles(config.option.gpu)


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, Any, Any]:
    """Comes before xdist's, which turns -n into workers."""
    option = config.option
    if option.help or option.version or hasattr(config, "workerinput"):
        return (yield)
    try:
        _check_options(config)
    except UserError as error:
        raise pytest.UsageError(str(error)) from None
    try:
        placement = config.stash[_PLACEMENT] = place("cpu" if option.gpu else option.device)
    except UserError as error:
        config.stash[_NO_PLACE], option.numprocesses = error, 0
        return (yield)
    if placement.exclusive and option.numprocesses not in ("auto", "logical") and not option.usepdb:
        # At least one, since the process that later starts the timing must not hold the GPU.
        option.numprocesses = min(option.numprocesses or 1, len(placement.gpus))
    return (yield)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers(config: pytest.Config) -> int | None:
    if "PYTEST_XDIST_AUTO_NUM_WORKERS" in os.environ and not config.stash[_PLACEMENT].exclusive:
        return None
    return config.stash[_PLACEMENT].workers(*host_resources())


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "slow: a scenario that runs only with --slow")
    config.addinivalue_line("markers", "ranks: a scenario that runs in two processes")
    if refusal := config.stash.get(_NO_PLACE, None):
        if isinstance(refusal, DriverTooOldError) and not config.option.collectonly:
            record_old_driver(config, refusal)
        pytest.exit(str(refusal), BROKEN_ENVIRONMENT)
    if config.option.help or config.option.version:
        return
    config.option.benchmark_disable = True  # timing happens later, in a process of its own
    _choose_paths(config)

    worker: dict[str, Any] = getattr(config, "workerinput", {})
    settings = worker.get("ampsuite")
    if settings is None:
        scratch = tempfile.TemporaryDirectory(prefix="ampsuite-")
        config.add_cleanup(scratch.cleanup)
        workers = Workers(config.stash[_PLACEMENT], Path(scratch.name))
        config.pluginmanager.register(workers)
        settings = workers.settings(0)
    folder = Path(settings["scratch"])
    crash_files = WorkerCrashFiles(folder, worker["workerid"]) if worker else None
    state = CollectionState(settings["device"], _profiles(config), crash_files)
    if not worker:
        builder = RecordBuilder(config, state.profiles, state.evidence)
        config.pluginmanager.register(Recorder(config, workers, builder))
        # By default xdist gives up after a few crashes, and each case may cost one.
        if getattr(config.option, "maxworkerrestart", "") is None:
            config.option.maxworkerrestart = "1000"
    if worker or not getattr(config.option, "numprocesses", None):
        os.environ.update(settings["variables"])
    config.pluginmanager.register(Collector(state, folder))


def _check_options(config: pytest.Config) -> None:
    if "timeout" in config.option and "timeout_method" not in config.option:
        raise UserError(clash_with_ours("--timeout"))  # it is not pytest-timeout's
    if _profiles(config) and config.option.device == "cuda":
        raise UserError("--gpu emulates a GPU, so it does not go with --device cuda")
    if config.option.sweep:
        from ampsuite.sweep.launch import parse_modes

        parse_modes(config.option.sweep)
        if _profiles(config):
            raise UserError("--sweep runs on a real device, so it does not go with --gpu")
    elif config.option.subjects:
        raise UserError("--subjects narrows the sweep, so it needs --sweep")
    built_in = set(case_files())
    for folder in _own_folders(config):
        if not set(case_files([folder])) - built_in and folder != cases_root():
            refusal = f"{folder} holds no case: no Python file in it declares a CASE"
            tell_the_parent(refusal)
            raise UserError(refusal)


def _own_folders(config: pytest.Config) -> tuple[Path, ...]:
    """Paths on the command line stand alone, unless --cases is there too."""
    flags = [Path(folder) for folder in config.option.cases]
    if not flags and config.option.file_or_dir:
        return ()
    return case_folders(flags, load_settings(config.invocation_params.dir))


def _choose_paths(config: pytest.Config) -> None:
    folders = _own_folders(config)
    named = config.stash[NAMED_PATHS] = list(config.option.file_or_dir)
    adopt(folders)
    if folders or config.getini("ampsuite_installed"):
        config.args = [*(named or [str(cases_root())]), *map(str, folders)]
