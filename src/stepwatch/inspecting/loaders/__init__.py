"""Timing a DataLoader by itself."""
