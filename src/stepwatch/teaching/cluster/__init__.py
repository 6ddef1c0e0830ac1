"""The book's sweep script, in `script/`, and two ways to run it.

Chapter 11 runs a copy of the script as it is, through `notebook`. `python -m` on this package
trains the script's model under a supervisor, `job`, which starts each `task` and saves `results`.
"""
