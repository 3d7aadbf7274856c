name: dltypes
description: Check models against their contracts and deployment targets.
branding:
  icon: check-circle
  color: green

inputs:
  models:
    description: Files or globs, one to a line. With none, [tool.dltypes] in pyproject.toml is read.
    default: ""
  against:
    description: A contract or an older model.
    default: ""
  targets:
    description: Deployment targets, such as tensorrt@10.16, apart by spaces, commas or lines.
    default: ""
  data:
    description: Real inputs.
    default: ""
  dtype:
    description: A narrower dtype that the models must survive.
    default: ""
  strict:
    description: Whether a warning fails the step too.
    default: "false"
  min-verdict:
    description: The weakest verdict that passes, which is tested or proved.
    default: ""
  sarif-file:
    description: Write the findings to this SARIF file, in place of annotations.
    default: ""
  extras:
    description: The extras of dltypes to install, apart by commas.
    default: onnxruntime
  python-version:
    description: The Python to run it with. The job's own Python is left as it is.
    default: "3.11"
  working-directory:
    description: Where to run it.
    default: .

# Inputs reach the scripts through the environment, so that none of them is read as shell code.
runs:
  using: composite
  steps:
    - id: python
      uses: actions/setup-python@v6
      with:
        python-version: ${{ inputs.python-version }}
        update-environment: false
    - id: install
      name: Install dltypes
      shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
        EXTRAS: ${{ inputs.extras }}
      run: |
        "$PYTHON" -m venv "$RUNNER_TEMP/dltypes"
        bin="$RUNNER_TEMP/dltypes/bin"
        [ -d "$bin" ] || bin="$RUNNER_TEMP/dltypes/Scripts"
        "$bin/python" -m pip install --quiet "$GITHUB_ACTION_PATH${EXTRAS:+[$EXTRAS]}"
        echo "program=$bin/dltypes" >> "$GITHUB_OUTPUT"
    - id: check
      name: Check the models
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        PROGRAM: ${{ steps.install.outputs.program }}
        MODELS: ${{ inputs.models }}
        AGAINST: ${{ inputs.against }}
        TARGETS: ${{ inputs.targets }}
        DATA: ${{ inputs.data }}
        DTYPE: ${{ inputs.dtype }}
        STRICT: ${{ inputs.strict }}
        MIN_VERDICT: ${{ inputs.min-verdict }}
        SARIF_FILE: ${{ inputs.sarif-file }}
      run: |
        args=(check)
        [ -z "$AGAINST" ] || args+=("--against=$AGAINST")
        [ -z "$DATA" ] || args+=("--data=$DATA")
        [ -z "$DTYPE" ] || args+=("--dtype=$DTYPE")
        [ -z "$MIN_VERDICT" ] || args+=("--min-verdict=$MIN_VERDICT")
        case "$STRICT" in
          true | True | TRUE) args+=(--strict) ;;
          false | False | FALSE | "") ;;
          *) echo "::error::the input strict must be true or false"; exit 2 ;;
        esac
        set -f
        for target in ${TARGETS//,/ }; do args+=("--target=$target"); done
        set +f
        if [ -n "$SARIF_FILE" ]; then
          args+=(--format=sarif)
          exec > "$SARIF_FILE"
        else
          args+=(--format=github)
        fi
        shopt -s globstar 2> /dev/null || true
        IFS=$'\r\n'
        # shellcheck disable=SC2086  # Each line is a glob.
        "$PROGRAM" "${args[@]}" -- $MODELS
