"""X as a linear map, with a file for each storage format."""
