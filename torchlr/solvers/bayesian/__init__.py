"""Bayesian robust PCA."""
