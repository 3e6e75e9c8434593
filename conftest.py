def pytest_addoption(pluginmanager):
    # Not `pytest_plugins`, which pytest refuses when a team's run has another root folder.
    pluginmanager.import_plugin("ampsuite.runner.plugin")
