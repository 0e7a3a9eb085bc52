"""The commands' parsers."""
