name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    name: ${{ matrix.dependencies }} dependencies
    runs-on: ubuntu-latest  # It has Chromium and Go.
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        dependencies: [newest, oldest]
    steps:
      - uses: actions/checkout@v7
      - id: floors
        run: .ci/floors | sed -n 's/^python==/python=/p' >> "$GITHUB_OUTPUT"
      - uses: actions/setup-python@v7
        with:
          python-version: ${{ matrix.dependencies == 'oldest' && steps.floors.outputs.python || '3.13' }}
      - name: Install actionlint
        run: |
          go install github.com/rhysd/actionlint/cmd/actionlint@v1.7.7
          echo "$(go env GOPATH)/bin" >> "$GITHUB_PATH"
      - run: .ci/run ${{ matrix.dependencies == 'oldest' && '--oldest' || '' }}
