"""Showing a record and its findings: as text, as a page, and in figures."""
