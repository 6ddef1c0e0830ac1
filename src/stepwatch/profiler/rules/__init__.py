"""Pure functions from a record to findings.

Each kind of finding is one function, named after it, and `judging.py` lists them all.
"""
