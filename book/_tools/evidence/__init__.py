"""Recording runs of the chapters, taking in those from elsewhere, and choosing what to show."""
