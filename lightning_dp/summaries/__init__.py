"""Releases other than a model: summary reports by key, and single statistics."""
