# What rehearse_nightly.py runs in place of each action: its inputs, with their defaults, and a
# script that gets them as variables. Folders below $STAND_IN hold what GitHub would keep.
actions/checkout:
  inputs: {repository: "", ref: "", token: "", path: ., persist-credentials: ""}
  run: |
    mkdir -p "$path"
    cp -a "$STAND_IN/repositories/${repository:-$GITHUB_REPOSITORY}/." "$path"

astral-sh/setup-uv:
  inputs: {python-version: "", activate-environment: "", enable-cache: ""}
  # The real one installs uv and that Python. This takes both from the host.
  run: |
    uv venv --quiet --no-project --python "$HOST_PYTHON" .venv
    echo "$PWD/.venv/bin" >> "$GITHUB_PATH"
    echo "VIRTUAL_ENV=$PWD/.venv" >> "$GITHUB_ENV"
    echo "UV_PYTHON=$("$HOST_PYTHON" -V | grep -o '3\.[0-9]*' | head -n 1)" >> "$GITHUB_ENV"

actions/upload-artifact: &upload
  inputs: {name: "", path: "", overwrite: "", retention-days: ""}
  run: |
    [ -e "$path" ] || exit 0
    mkdir -p "$STAND_IN/artifacts/$GITHUB_RUN_NUMBER/$name"
    if [ -d "$path" ]; then path=$path/.; fi
    cp -a "$path" "$STAND_IN/artifacts/$GITHUB_RUN_NUMBER/$name"

actions/upload-pages-artifact: *upload

actions/download-artifact:
  inputs: {pattern: "", merge-multiple: "", path: .}
  run: |
    shopt -s nullglob
    for artifact in "$STAND_IN/artifacts/$GITHUB_RUN_NUMBER"/$pattern; do
      mkdir -p "$path"
      if [ "$merge_multiple" = true ]; then artifact=$artifact/.; fi
      cp -a "$artifact" "$path"
    done

actions/cache/restore:
  inputs: {path: "", key: "", restore-keys: ""}
  run: |
    shopt -s nullglob
    caches=("$STAND_IN/caches/$restore_keys"*)
    [ ${#caches[@]} = 0 ] || cp -aT "${caches[-1]}" "$path"

actions/cache/save:
  inputs: {path: "", key: ""}
  run: |
    mkdir -p "$STAND_IN/caches"
    [ -e "$STAND_IN/caches/$key" ] || cp -aT "$path" "$STAND_IN/caches/$key"

actions/deploy-pages:
  inputs: {artifact_name: ""}
  run: |
    mkdir -p "$STAND_IN/pages"
    cp -aT "$STAND_IN/artifacts/$GITHUB_RUN_NUMBER/$artifact_name" "$STAND_IN/pages/$GITHUB_RUN_NUMBER"
