"""From SMILES and SDF records to graphs with atom and bond features."""
