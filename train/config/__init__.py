"""Settings, presets and options. Nothing here imports torch at module level."""
