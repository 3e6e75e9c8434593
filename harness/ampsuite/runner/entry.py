"""pytest's entry point. It stays out of every run but one that passes `--cases`."""

from collections.abc import Generator

import pytest


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(
    early_config: pytest.Config, parser: pytest.Parser, args: list[str]
) -> Generator[None, None, None]:
    yield  # a conftest may load the plugin itself, or have a --cases of its own
    unknown = parser.parse_known_and_unknown_args(args)[1]
    if any(word.partition("=")[0] == "--cases" for word in unknown):
        early_config.pluginmanager.import_plugin("ampsuite.runner.plugin")
