"""The commands' parsers and error handling."""
