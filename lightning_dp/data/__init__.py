"""Who is trained on: ids, privacy units and the Poisson loader."""
