"""The built site: its pages, its search, and the notebooks that it offers for download."""
