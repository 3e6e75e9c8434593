name: Install the controller
description: Puts ampsuite, without torch, on the PATH, with the Pythons that the releases need.

runs:
  using: composite
  steps:
    - uses: astral-sh/setup-uv@v7
      with:
        python-version: "3.11"
        activate-environment: true
        enable-cache: false
    - shell: bash
      # The ampsuite that holds this action, wherever it was checked out. A team's own uv settings
      # are for its project.
      run: |
        cd "$GITHUB_ACTION_PATH/../../.."
        uv python install --no-config 3.10 3.11
        uv pip install --no-config --excludes .github/without-torch.txt .
