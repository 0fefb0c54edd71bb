"""The families: a file for each likelihood."""
