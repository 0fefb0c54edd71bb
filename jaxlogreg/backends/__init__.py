"""Arrays, control flow, threads and compilation, for NumPy and for JAX."""
