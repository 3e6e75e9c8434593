# Hosted runners only: a pull request never reaches a GPU runner.
name: Checks

on:
  push:
  pull_request:

permissions:
  contents: read

concurrency:
  group: checks-${{ github.ref }}
  cancel-in-progress: true

jobs:
  tox:
    strategy:
      fail-fast: false
      matrix:
        environment: [lint, type, test, lowest, 1.13.1, latest]
    runs-on: ubuntu-latest
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: ./.github/actions/controller
      - run: uvx --with tox-uv tox run -e "$ENVIRONMENT"
        env:
          ENVIRONMENT: ${{ matrix.environment }}
