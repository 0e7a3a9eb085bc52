"""`schur-profile prediction`: times prediction against RDKit's parsing and the forward passes."""

import os
import tempfile
from pathlib import Path

import torch
from rdkit import Chem

from schur_profiling.harness.machine import Action, measure_seconds
from schur_triton import load_model, match
from train.artifacts.run_directory import MODEL
from train.artifacts.task_file import read_task
from train.data.tables.table_file import open_table
from train.featurizers.structures import parse_structures, split_into_chunks
from train.predict import predict_file


def run_benchmark(run: Path, file: Path) -> None:
    torch.set_num_threads(1)
    model = load_model(run / MODEL)
    features = read_task(run, model.config).features or "ogb"
    smiles = [row.structure for row in open_table(file).rows()]
    parsed = (parse_structures(chunk, "smiles", features) for chunk in split_into_chunks(smiles))
    batches = [match(chunk.arrays.graphs(), model.config.templates) for chunk in parsed]

    def parse_smiles() -> None:
        for text in smiles:
            Chem.MolFromSmiles(text)

    with tempfile.TemporaryDirectory() as directory, torch.no_grad():

        def predict(workers: int | None) -> None:
            out = Path(directory, "out.csv")
            predict_file(run, file, out, overwrite=True, device="cpu", workers=workers)

        model(batches[0])
        minimum = _print_time("RDKit's parsing", parse_smiles)
        minimum += _print_time("forward", lambda: [*map(model, batches)])
        serial = _print_time("prediction, one process", lambda: predict(1))
        parallel = _print_time("prediction, all cores", lambda: predict(None))
    print(
        f"Against parsing and forward passes on one core, prediction takes {serial / minimum:.2f} "
        f"times as long on one core, and {parallel / minimum:.2f} times on all"
    )


def _print_time(label: str, action: Action) -> float:
    cpu_seconds = sum(os.times()[:4])
    seconds = measure_seconds(action)
    busy_cores = (sum(os.times()[:4]) - cpu_seconds) / seconds
    print(f"{label}: {seconds:.2f} s, {busy_cores:.2f} cores busy")
    return seconds
