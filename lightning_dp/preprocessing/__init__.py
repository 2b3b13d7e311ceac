"""Statistics for preparing the data, charged to the same ε as training."""
