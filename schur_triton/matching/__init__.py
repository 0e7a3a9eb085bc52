"""The search for instances of templates."""
