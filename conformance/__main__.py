import os
import sys

# `python -m` puts the current folder first, where a project's json.py would hide Python's.
if sys.path[0] == os.getcwd():
    sys.path.append(sys.path.pop(0))

from conformance.cli import main

raise SystemExit(main())
