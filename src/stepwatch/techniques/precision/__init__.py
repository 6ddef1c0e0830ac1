"""Precision modes: `switch` sets one, and `support` says whether a device has hardware for it.

`compare` runs the user's `step` in each mode, measures its `accuracy` against float64, times it,
and returns a `table`.
"""
