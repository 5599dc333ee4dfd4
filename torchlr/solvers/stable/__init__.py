"""Stable, quantised and block principal component pursuit."""
