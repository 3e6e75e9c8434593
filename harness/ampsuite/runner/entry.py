"""The two ways into the plugin: `ampsuite run`, and pytest's entry point.

The entry point is loaded into every pytest run in the environment, so it imports nothing heavy,
and loads the plugin only when `--cases` is passed. It also explains a clash between a project's
own option and one that installing ampsuite brought.
"""

import argparse
import os
import re
from collections.abc import Generator
from typing import Any

import pytest

from ampsuite.common.paths import cases_root

_PARSER = pytest.StashKey[pytest.Parser]()
_DEPENDENCIES = ("timeout", "xdist", "benchmark")  # each names a plugin and its group of options


def run_cases(arguments: list[str]) -> int:
    """0 if all is as expected, 1 on a finding, and 2 otherwise."""
    status = pytest.main(
        [
            *("-p", "ampsuite.runner.plugin", "-p", "no:cacheprovider", "--noconftest"),
            *("-c", os.devnull, f"--rootdir={cases_root().parent}"),
            *("-o", "ampsuite_installed=true", "-n", "auto", "--no-header"),
            "--assert=plain",  # or pytest warns that it is too late to rewrite this package
            *arguments,
        ]
    )
    return int(status) if status in (0, 1) else 2


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(
    early_config: pytest.Config, parser: pytest.Parser, args: list[str]
) -> Generator[None, None, None]:
    early_config.stash[_PARSER] = parser
    try:
        yield  # a conftest may load the plugin itself, or have a --cases of its own
        unknown = parser.parse_known_and_unknown_args(args)[1]
    except (argparse.ArgumentError, ValueError) as error:
        _explain_clash(error, parser)
        raise
    if any(word.partition("=")[0] == "--cases" for word in unknown):
        try:
            early_config.pluginmanager.import_plugin("ampsuite.runner.plugin")
            parser.parse_known_args(args)  # pytest 8 finds a clash only when it parses
        except (argparse.ArgumentError, ValueError) as error:
            if flag := _clashing_flag(error):
                raise pytest.UsageError(clash_with_ours(flag)) from None
            raise


def pytest_exception_interact(node: pytest.Item | pytest.Collector, call: Any) -> None:
    """A conftest further down adds its options only when its folder is collected."""
    if call.when == "collect" and (parser := node.config.stash.get(_PARSER, None)):
        _explain_clash(call.excinfo.value, parser)


def clash_with_ours(flag: str) -> str:
    return (
        f"this project has its own pytest option {flag}, and so has ampsuite. Run the cases with "
        "`ampsuite run` in place of `pytest`: it takes the same arguments, and reads no conftest."
    )


def _clashing_flag(error: BaseException) -> str | None:
    found = re.search(r"(?:conflicting option strings?: |already used by \[')(-[\w-]+)", str(error))
    return found[1] if found else None


def _explain_clash(error: BaseException, parser: pytest.Parser) -> None:
    if (flag := _clashing_flag(error)) is None:
        return
    for name in (*_DEPENDENCIES, "ampsuite"):
        if any(flag in option.names() for option in parser.getgroup(name).options):
            raise pytest.UsageError(
                clash_with_ours(flag)
                if name == "ampsuite"
                else f"this project has its own pytest option {flag}, and so has pytest-{name}, "
                f"which ampsuite depends on. Add `-p no:{name}` to `addopts` in your pytest "
                "settings. `ampsuite run` does not read them, and goes on working."
            ) from None
