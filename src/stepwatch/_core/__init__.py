"""Plumbing that has nothing to do with PyTorch: argument checks, text, tables and saving."""
