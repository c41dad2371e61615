name: nightly

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:
    inputs:
      start:
        description: The first seed (a new one if empty)
      time:
        description: How long each shard searches, up to 5h
        default: 1h

permissions:
  actions: read
  contents: read

env:
  PROGRAM: cargo run --quiet --release --locked --
  TIME: ${{ inputs.time || '1h' }}

jobs:
  shard:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        index: [0, 1, 2, 3]
    steps:
      - uses: actions/checkout@v5
      - run: rustup default 1.95
      - uses: ./
        with:
          program: ${{ env.PROGRAM }}
          shard: ${{ matrix.index }}/4
          start: ${{ inputs.start }}
          time: ${{ env.TIME }}

  merge:
    needs: shard
    if: always()
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
      - run: rustup default 1.95
      - uses: ./
        with:
          program: ${{ env.PROGRAM }}
          shards: 4

  # crashlab-cdc on real etcd: as it is, and while it is upgraded from the last release.
  cluster:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        name: [cdc, upgrade]
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0
      - run: rustup default 1.95
      - run: .ci/install etcd-server protobuf-compiler libprotobuf-dev
      - run: |
          cargo install --locked --path cdc --features etcd --debug
          install "$(.ci/released build)" ~/.cargo/bin/crashlab-cdc-released
      - uses: ./
        with:
          name: ${{ matrix.name }}
          cluster: examples/cluster/cdc/${{ matrix.name }}.toml
          shard: 0/1
          start: ${{ inputs.start }}
          time: ${{ env.TIME }}
      - uses: ./
        with:
          name: ${{ matrix.name }}
          cluster: examples/cluster/cdc/${{ matrix.name }}.toml

  # What a user gets who has no lock file, with the clients for etcd, S3 and Kafka.
  newest-dependencies:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
      - run: rustup default 1.95 && rustup component add clippy
      - run: .ci/install protobuf-compiler libprotobuf-dev
      - run: cargo update
      - run: cargo clippy --workspace --all-targets --all-features -- --deny warnings
      - run: cargo test

  long-checks:
    runs-on: ubuntu-latest
    # These parts test Debian's builds of programs, and trace them.
    container:
      image: rust:1.95-bookworm
      options: --privileged
    strategy:
      fail-fast: false
      matrix:
        part: [search, bugs, cluster-long, simulation-long, programs, engines, outside, test-entry, benches, coverage]
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0
      - run: rustup component add clippy rustfmt && git config --global --add safe.directory '*'
      - run: .ci/install python3-pip python3-venv
      - uses: mamba-org/setup-micromamba@v2
      - run: .ci/full ${{ matrix.part }}
