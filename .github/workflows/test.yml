name: test

on: [push, pull_request]

permissions:
  contents: read

concurrency:
  group: test-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
      - run: rustup default 1.95
      - run: .ci/run
      - if: failure()
        uses: actions/upload-artifact@v7
        with:
          name: reports
          path: reports/

  outside:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0
      - run: rustup default 1.95 && rustup component add clippy rustfmt
      - run: .ci/outside
