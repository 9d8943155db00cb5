"""The default search spaces, one file for each algorithm."""
