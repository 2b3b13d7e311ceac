"""Searches for the clip norm, ε, and the learning rate with its schedule. `report` writes the HTML report.

`workflow` runs a whole search: `search` decides what to try, `experiment` trains it, and `trials` writes it down.
"""
