"""What stands behind `cost`, `solve` and `covariance`, where any value may be a tracer."""
