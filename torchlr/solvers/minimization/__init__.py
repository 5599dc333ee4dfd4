"""Robust low-rank minimisation."""
