"""Robust subspace recovery."""
