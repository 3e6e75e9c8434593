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
      # are for its project. With --no-bin, a self-hosted runner's ~/.local/bin stays as it is.
      run: |
        cd "$GITHUB_ACTION_PATH/../../.."
        uv python install --no-config --no-bin 3.10 3.11
        uv pip install --quiet --no-config --excludes .github/without-torch.txt .
