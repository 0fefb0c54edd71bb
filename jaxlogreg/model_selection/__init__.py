"""Many fits of one data set: paths, tuning, the bootstrap and splits."""
