"""Checking what users pass, and encoding labels, frames and formulas."""
