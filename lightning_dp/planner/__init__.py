"""Solves for σ, ε, the epochs or the batch size before any training. It imports no torch."""
