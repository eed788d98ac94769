name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Make room for the environment's 10 GB
        run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android
      - name: Keep the compiled programs, the CPU kernels and the test model between runs
        uses: actions/cache@v4
        with:
          path: |
            ~/.cache/maxtext-vllm
            ~/.cache/huggingface
          key: tests-${{ hashFiles('requirements.lock') }}-${{ github.sha }}
          restore-keys: tests-${{ hashFiles('requirements.lock') }}-
      - run: .ci/run
