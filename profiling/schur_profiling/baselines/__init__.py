"""The implementations in eager torch and PyG that the library is timed against."""
