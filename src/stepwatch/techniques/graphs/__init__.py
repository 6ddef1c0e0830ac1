"""Capturing a training step once, and replaying it."""
