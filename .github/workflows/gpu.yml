name: gpu

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: gpu-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  gpu:
    # It waits for the variable GPU_RUNNER to be true, and takes no pull request from a fork.
    if: >-
      vars.GPU_RUNNER == 'true' &&
      (github.event_name != 'pull_request' ||
       github.event.pull_request.head.repo.full_name == github.repository)
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 2 # the base too, which a private repository would not give without a token
          persist-credentials: false
      - name: Install into a fresh environment
        run: |
          python3 -m venv "$RUNNER_TEMP/venv"
          "$RUNNER_TEMP/venv/bin/pip" install --editable '.[dev,cudnn]'
          echo "$RUNNER_TEMP/venv/bin" >> "$GITHUB_PATH"
      - name: Make sure that the tests will not skip
        run: python -c 'import torch; torch.zeros(1, device="cuda")'
      - run: pytest -m gpu
      - if: github.event_name == 'pull_request'
        uses: ./
        with:
          suite: paged
          arguments: --device cuda --arms native
