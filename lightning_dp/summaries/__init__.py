"""Releases other than a model: summary reports, single statistics and private metrics."""
