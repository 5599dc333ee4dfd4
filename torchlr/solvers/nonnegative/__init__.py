"""Robust non-negative factorisation."""
