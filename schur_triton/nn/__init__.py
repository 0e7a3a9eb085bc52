"""Equivariant layers for any model."""
