name: onnxfold
description: Optimize ONNX models, check that they compute the same, and hold them to budgets.
branding:
  icon: minimize-2
  color: blue

inputs:
  models:
    description: Files, folders or globs, one on each line.
    required: true
  output:
    description: The output file, or the folder for several models. By default NAME.opt.onnx beside each.
  config:
    description: A config file. By default onnxfold.toml, else [tool.onnxfold] in pyproject.toml.
  check:
    description: Set to true to write no model.
    default: "false"
  strict:
    description: Set to true to fail on an unverified model or a rollback.
    default: "false"
  args:
    description: Further options of `onnxfold optimize`, quoted as in a shell. Nothing in them is expanded.
  reports:
    description: The folder for report.json, report.md, report.xml and report.html.
    default: onnxfold-reports
  python-version:
    description: The Python that onnxfold runs on. Later steps keep their own.
    default: "3.12"

outputs:
  exit-status:
    description: The exit status of `onnxfold optimize`.
    value: ${{ steps.optimize.outputs.exit-status }}
  reports:
    description: The folder that holds the reports.
    value: ${{ inputs.reports }}

runs:
  using: composite
  steps:
    - id: python
      uses: actions/setup-python@v7
      with:
        python-version: ${{ inputs.python-version }}
        update-environment: false

    - id: install
      name: Install onnxfold
      shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
      run: |
        # On Linux this Python may not find its own libpython, and setup-python exports nothing here.
        libraries="${PYTHON%/bin/*}/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
        export LD_LIBRARY_PATH="$libraries"
        echo "libraries=$libraries" >> "$GITHUB_OUTPUT"
        home=$(mktemp -d "$RUNNER_TEMP/onnxfold-XXXXXX")
        "$PYTHON" -m venv "$home"
        python="$home/bin/python"
        [ -e "$python" ] || python="$home/Scripts/python.exe"
        "$python" -m pip install --quiet --disable-pip-version-check "$GITHUB_ACTION_PATH"
        echo "python=$python" >> "$GITHUB_OUTPUT"

    # Inputs arrive through the environment, so that no file's name can become a command.
    - id: optimize
      name: Optimize
      shell: bash
      env:
        PYTHON: ${{ steps.install.outputs.python }}
        LD_LIBRARY_PATH: ${{ steps.install.outputs.libraries }}
        MODELS: ${{ inputs.models }}
        OUTPUT: ${{ inputs.output }}
        CONFIG: ${{ inputs.config }}
        CHECK: ${{ inputs.check }}
        STRICT: ${{ inputs.strict }}
        ARGS: ${{ inputs.args }}
        REPORTS: ${{ inputs.reports }}
      run: |
        command=("$PYTHON" -I -m onnxfold optimize)
        refuse() {
          echo "error: $1" >&2
          echo "exit-status=2" >> "$GITHUB_OUTPUT"
          exit 2
        }
        add_switch() {
          case "$2" in
            true | True | TRUE) command+=("--$1") ;;
            false | False | FALSE | "") ;;
            *) refuse "the input $1 takes true or false." ;;
          esac
        }
        add_switch check "$CHECK"
        add_switch strict "$STRICT"
        if [ -n "$OUTPUT" ]; then command+=("--output=$OUTPUT"); fi
        if [ -n "$CONFIG" ]; then command+=("--config=$CONFIG"); fi
        for format in json md xml html; do
          rm -f -- "$REPORTS/report.$format"
          command+=("--report=$REPORTS/report.$format")
        done
        words=$(printf '%s\n' "$ARGS" | xargs printf '%s\n') || refuse "the input args has an unmatched quote."
        add_lines() {
          while read -r line; do
            if [ -n "$line" ]; then command+=("$line"); fi
          done <<< "${1//$'\r'/}"
        }
        add_lines "$words"
        command+=(--)
        add_lines "$MODELS"

        # The log shows names from the models, which the runner must not take for its own commands.
        token=$("$PYTHON" -I -c "import secrets; print(secrets.token_hex())")
        echo "::stop-commands::$token"
        status=0
        "${command[@]}" 2>&1 || status=$?
        echo "::$token::"

        if [ -f "$REPORTS/report.md" ]; then cat -- "$REPORTS/report.md" >> "$GITHUB_STEP_SUMMARY"; fi
        echo "exit-status=$status" >> "$GITHUB_OUTPUT"
        exit "$status"
