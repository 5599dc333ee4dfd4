"""Seeded synthetic problems with known answers."""

from torchlr.data.scenes import ReflectionScene, reflection_scene

__all__ = ["ReflectionScene", "reflection_scene"]
