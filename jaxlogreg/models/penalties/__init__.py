"""The penalties: a file for each."""
