"""Capturing a training step once, and replaying it.

`step` checks the `requirements` and makes a `capture`. That warms up in a `rehearsal`, and records
on the `backend`. Before each replay, `guards` check the values that `search` found by `mentions`.
"""
