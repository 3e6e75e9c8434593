# Checks that are too slow for every push, or that a new release of a library can break.
name: Weekly

on:
  schedule:
    - cron: "43 4 * * 0"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  # The newest Lightning, Accelerate and transformers, under the doctor and the CUDA emulation.
  frameworks:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: ./.github/actions/controller
      - run: uvx --with tox-uv tox run -e frameworks

  # The cases still catch each fault that is planted in torch.
  faults:
    runs-on: ubuntu-latest
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: ./.github/actions/controller
      - name: Install the newest release of the table, whose source the faults are written for
        run: |
          python - > "$RUNNER_TEMP/torch.txt" <<'END'
          from ampsuite.common.releases import RELEASES

          for name in ("torch", "torchvision", "torchaudio"):
              print(f"{name}=={getattr(RELEASES[-1], name)}")
          END
          uv pip install --requirements "$RUNNER_TEMP/torch.txt" setuptools --editable .
      - run: python benchmarks/mutation.py
