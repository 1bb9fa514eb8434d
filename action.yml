name: attnbench gate
description: Fail a change that is slower than its base, or that changes an output or a token id.
branding:
  icon: activity
  color: blue

inputs:
  suite:
    description: A built-in suite's name, or the path of a .py suite.
    required: true
  base:
    description: The revision to compare with. By default, the base of the pull request, merge queue or push.
    default: ""
  margin:
    description: The slowdown that must be ruled out.
    default: 2%
  budget:
    description: How long to go on measuring while the gate is undecided.
    default: 15m
  criteria:
    description: A file of acceptance criteria to judge as well.
    default: ""
  arguments:
    description: More options for `attnbench compare`, split as a shell would but never expanded.
    default: ""
  undecided:
    description: What an undecided gate does, `fail` or `warn`.
    default: fail
  install:
    description: "`true` installs this version of attnbench where none is on the PATH."
    default: "true"
  artifact:
    description: The name under which the record and reports are uploaded. Empty uploads nothing.
    default: attnbench-gate

outputs:
  result:
    description: passed, failed or undecided.
    value: ${{ steps.gate.outputs.result }}
  status:
    description: The gate's exit status.
    value: ${{ steps.gate.outputs.status }}
  folder:
    description: The folder that holds record/, gate.md and gate.xml.
    value: ${{ steps.gate.outputs.folder }}

runs:
  using: composite
  steps:
    - name: Install attnbench
      if: inputs.install == 'true'
      shell: bash
      run: command -v attnbench || python -m pip install "$GITHUB_ACTION_PATH"

    # Inputs reach the script as variables, so that no branch's name can become a command.
    - name: Measure and judge
      id: gate
      shell: bash
      env:
        GATE_SUITE: ${{ inputs.suite }}
        GATE_BASE: ${{ inputs.base }}
        GATE_EVENT_BASE: ${{ github.event.pull_request.base.sha || github.event.merge_group.base_sha || github.event.before }}
        GATE_MARGIN: ${{ inputs.margin }}
        GATE_BUDGET: ${{ inputs.budget }}
        GATE_CRITERIA: ${{ inputs.criteria }}
        GATE_ARGUMENTS: ${{ inputs.arguments }}
        GATE_UNDECIDED: ${{ inputs.undecided }}
      run: bash "$GITHUB_ACTION_PATH/.github/gate.sh"

    - name: Keep the record
      if: ${{ !cancelled() && inputs.artifact != '' && steps.gate.outputs.folder != '' }}
      uses: actions/upload-artifact@v4
      with:
        name: ${{ inputs.artifact }}
        path: ${{ steps.gate.outputs.folder }}
