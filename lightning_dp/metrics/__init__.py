"""`PrivateMetric`: noised scores of a model on protected data, paid for by its training run."""
