"""The book's procedure for finding a bottleneck, run on the user's own loop."""
