"""Writing a vector into files that other programs load without steerx."""
