"""Precision modes: `switch` sets one, and `support` says whether a device has hardware for it.

`trial` compares the modes: it runs the user's `step` in each, measures its `accuracy` against
float64, times it, and returns a `table`.
"""
