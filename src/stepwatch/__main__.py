import os
import sys

# `python -m` puts the current folder first, where the user's statistics.py would hide Python's.
if sys.path[0] == os.getcwd() and not sys.flags.safe_path:
    del sys.path[0]

from stepwatch.cli import main

sys.exit(main())
