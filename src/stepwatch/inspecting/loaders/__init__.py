"""Timing a DataLoader by itself.

`sweep` checks the dataset (`importable`, `repeats`), then times a `feed` pinned by `affinity`.
"""
