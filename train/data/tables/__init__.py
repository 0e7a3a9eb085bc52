"""Tables of molecules: CSV, xlsx, SDF and SMILES files."""
