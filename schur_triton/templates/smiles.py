"""Parses a SMILES string into a graph."""

import networkx as nx


def read_smiles(smiles: str) -> tuple[nx.Graph, list[str]]:
    """Returns the graph of the heavy atoms in the order written, and their symbols."""
    # Imported here, since most users of templates never need RDKit.
    from rdkit import Chem, rdBase

    options = Chem.SmilesParserParams()
    # A fragment need not be a valid molecule, and a space must not silently truncate it.
    options.sanitize = options.parseName = options.allowCXSMILES = False
    with rdBase.BlockLogs():
        molecule = Chem.MolFromSmiles(smiles, options)
    if molecule is None:
        raise ValueError(f"{smiles!r} is not a SMILES string that RDKit can read")
    symbols = {a.GetIdx(): a.GetSymbol() for a in molecule.GetAtoms() if a.GetAtomicNum() != 1}
    bonds = ((bond.GetBeginAtomIdx(), bond.GetEndAtomIdx()) for bond in molecule.GetBonds())
    graph = nx.empty_graph(symbols)
    graph.add_edges_from((u, v) for u, v in bonds if u in symbols and v in symbols)
    return graph, list(symbols.values())
