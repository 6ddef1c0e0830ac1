"""Trials: runs of a script that are cut short or repeated, and so must change nothing."""
