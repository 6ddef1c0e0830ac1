"""`measure` and `compare`, and what they rest on.

A call goes from `timing` (the two functions) to `runner` (warm-up and rounds) to `clock` (one timed
block of calls). `statistics` and `notices` then judge the samples, and `results` presents them.
"""
