"""The checks of a step before anything is charged."""
