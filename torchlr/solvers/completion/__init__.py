"""Robust matrix completion."""
