name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        include:
          - {image: ubuntu-22.04, python: "3.11"}
          - {image: ubuntu-24.04, python: "3.12"}
    runs-on: ${{ matrix.image }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0  # the upgrade tests run the previous release
      - uses: actions/setup-python@v5
        id: python
        with:
          python-version: ${{ matrix.python }}
      # The lab boots containers, which takes root. Its images go on the runner's larger disk.
      - name: Lint and test
        env:
          PYTHON: ${{ steps.python.outputs.python-path }}
          HOSTPREP_LAB_CACHE: /mnt/hostprep-lab
        run: |
          sudo --preserve-env=PYTHON,HOSTPREP_LAB_CACHE scripts/lint
          sudo --preserve-env=PYTHON,HOSTPREP_LAB_CACHE scripts/test --require-lab
