"""Undoes whatever a pass on training data writes."""
