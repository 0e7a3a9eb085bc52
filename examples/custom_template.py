"""Matches a labelled ring and a fused ring system in molecules, and applies a layer to them."""

from torch import nn
from torch_geometric.data import Batch
from torch_geometric.utils import from_smiles

from schur_triton import SchurConv, Template, assert_equivariant, match

# PyG's `from_smiles` puts the atomic number in column 0 of `x`.
PYRIDINE = Template.from_smiles("n1ccccc1", elements={"C": 6, "N": 7})
# With no elements, any two fused 6-rings.
FUSED = Template.from_smiles("c1ccc2ccccc2c1")

MOLECULES = {
    "nicotine": "CN1CCCC1c1cccnc1",
    "quinoline": "c1ccc2ncccc2c1",
    "anthracene": "c1ccc2cc3ccccc3cc2c1",
    "pyrimidine": "c1cncnc1",
}


def main() -> list[list[int]]:
    """Returns the instance count of each template in each molecule."""
    templates = [PYRIDINE, FUSED]
    # The nitrogen breaks the ring's symmetry, so a Schur layer has 6 weights there, not 4.
    named_templates = {"pyridine": PYRIDINE, "6-ring": Template.cycle(6), "fused": FUSED}
    for name, template in named_templates.items():
        schur_count, complete_count = template.num_eigenspaces, template.num_equivariant_maps
        print(f"{name}: {schur_count} Schur maps of {complete_count} in all")

    data = Batch.from_data_list([from_smiles(smiles) for smiles in MOLECULES.values()])
    matched = match(data, templates)
    for name, counts in zip(MOLECULES, matched.instance_counts.T.tolist(), strict=True):
        print(f"{name}: {counts[0]} pyridine, {counts[1]} fused")

    conv = SchurConv(8, 16, templates)
    print("Output:", list(conv(nn.Embedding(119, 8)(data.x[:, 0]), matched).shape))
    assert_equivariant(conv, matched, in_channels=8)
    return matched.instance_counts.tolist()


if __name__ == "__main__":
    main()
