"""The survey's general model and its presets."""
