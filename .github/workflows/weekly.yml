name: Newest releases

on:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  tox:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        arguments: [-e test -- -m slow tests, -e scoreboard]
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: sudo apt-get update && sudo apt-get install --yes strace redis-server
      - run: npm install --global azurite
      - name: Choose the newest torch, and drop the pins
        run: |
          newest=$(pip index versions torch | sed -n 's/^torch (\(.*\))$/\1/p')
          echo "DCP_TORCH=$newest" >> "$GITHUB_ENV"
          : > requirements/constraints.txt
      - run: scripts/tox ${{ matrix.arguments }}
        env:
          PLANTED_EVERY: "1"
      - run: git diff docs/scoreboard.md
