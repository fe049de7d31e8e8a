repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff, mypy and the import rules
        entry: scripts/tox -e lint
        language: system
        types_or: [python, toml]
        pass_filenames: false
