"""The default data set: ZINC's task on the NCI molecules that the rdkit package ships."""

import importlib.util
import logging
from functools import partial
from pathlib import Path
from typing import Any

import torch

from train.data.dataset import Dataset, SplitGraphs, cached_graphs
from train.data.repeats import group_repeats
from train.data.splits import split_by_groups
from train.errors import UserError
from train.featurizers.molecules import featurize_molecules, get_atom_types, get_bond_types
from train.featurizers.ogb_import import import_ogb

logger = logging.getLogger(__name__)

NCI_NAME = "nci-5k"
_SMILES_FILE = "NCI/first_5K.smi"


def load_nci(data_version: int) -> Dataset:
    from rdkit import RDConfig, __version__

    scorer = Path(RDConfig.RDContribDir, "SA_Score", "sascorer.py")
    files = [Path(RDConfig.RDDataDir, _SMILES_FILE), scorer, scorer.with_name("fpscores.pkl.gz")]
    for file in files:
        if not file.is_file():
            raise UserError(f"{file} is missing. The rdkit package on PyPI ships it.")
    key = [*files, __version__, import_ogb().__version__]
    build = partial(_build_graphs, scorer, data_version)
    graphs, splits = cached_graphs(f"{NCI_NAME}-v{data_version}", key, build)
    return Dataset(NCI_NAME, graphs, splits, get_atom_types(), get_bond_types(), metric="mae")


def _build_graphs(scorer_path: Path, data_version: int) -> SplitGraphs:
    from rdkit.Chem import Crippen, rdBase

    # Imported by path, since RDKit's `Contrib` directory is not a package.
    spec = importlib.util.spec_from_file_location(scorer_path.stem, scorer_path)
    assert spec is not None and spec.loader is not None
    spec.loader.exec_module(scorer := importlib.util.module_from_spec(spec))
    molecules = list(list_distinct_molecules().values())
    with rdBase.BlockLogs():
        y = [Crippen.MolLogP(molecule) - scorer.calculateScore(molecule) for molecule in molecules]
    graphs = featurize_molecules(molecules, torch.tensor(y))
    return graphs, split_by_groups(group_repeats(graphs, True, data_version))


def list_distinct_molecules() -> dict[str, Any]:
    """Returns the valid RDKit molecules, keyed by canonical SMILES."""
    from rdkit import Chem, RDConfig, rdBase

    path = Path(RDConfig.RDDataDir, _SMILES_FILE)
    lines = [line for line in path.read_text().splitlines() if line.strip()]
    with rdBase.BlockLogs():
        parsed = [Chem.MolFromSmiles(line.split()[0]) for line in lines]
    valid = [molecule for molecule in parsed if molecule is not None]
    distinct = {Chem.MolToSmiles(molecule): molecule for molecule in valid}
    logger.info(
        f"{path.name}: kept {len(distinct)} molecules; left out {len(parsed) - len(valid)} that "
        f"RDKit rejects and {len(valid) - len(distinct)} duplicates"
    )
    return distinct
