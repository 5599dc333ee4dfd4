"""Robust PCA with other models of the outliers."""
