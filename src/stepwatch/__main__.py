import os
import sys

# `python -m` puts the current folder first, where the user's statistics.py would hide Python's.
# Only `check` is meant to see the modules that a script here would get.
if sys.path[0] == os.getcwd() and not sys.flags.safe_path and sys.argv[1:2] != ["check"]:
    del sys.path[0]

from stepwatch.cli import main

sys.exit(main())
