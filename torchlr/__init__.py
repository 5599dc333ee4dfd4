"""Differentiable low-rank decompositions."""
