"""Prediction from Python, and the entry point of `python -m train.predict`."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from train.cli.predict import main, predict_file

if TYPE_CHECKING:
    import pandas

    from train.inference.ensemble import Runs

__all__ = ["main", "predict", "predict_file"]


def predict(
    runs: "Runs",
    smiles: Iterable[str],
    *,
    embeddings: bool = False,
    device: str = "auto",
    workers: int | None = None,
) -> "pandas.DataFrame":
    """Predicts the targets of a trained run for molecules.

    Args:
        runs: A run directory, or a sequence of them for an ensemble. The directory of a `--seeds`
            or `--folds` run is an ensemble too.
        smiles: The molecules. The result keeps the index of a pandas Series.
        embeddings: Whether to add each molecule's readout vector, as `embedding_0` and so on.
        device: "auto", "cpu", "cuda", "cuda:1" and so on.
        workers: The number of processes. By default one for each core if there are many molecules.

    Returns:
        One row for each SMILES, in order, with the columns `smiles`, `TARGET_pred`, `warning` and
        `error`. A multi-class target adds `TARGET_prob_CLASS`, and an ensemble `TARGET_std`. An
        invalid molecule has a message in `error`, and NaN as its numeric predictions.

    Raises:
        TypeError: If `smiles` is one string or a DataFrame.
        UserError: If a run is missing or damaged, was not trained on molecules, or cannot form an
            ensemble with the others; or if `device` cannot be used.
    """
    import pandas

    from train.inference.ensemble import Ensemble

    if isinstance(smiles, str | pandas.DataFrame):
        raise TypeError(f"smiles must be a list of strings, not a {type(smiles).__name__}")
    ensemble = Ensemble(runs, device, embeddings)
    # pandas gives NaN for an empty cell.
    texts = ["" if pandas.isna(text) else str(text) for text in smiles]
    parts = list(map(pandas.DataFrame, ensemble.predict(texts, "smiles", workers)))
    frame = pandas.concat(parts or [pandas.DataFrame(columns=ensemble.columns)], ignore_index=True)
    frame.insert(0, "smiles", texts)
    return frame.set_axis(smiles.index) if isinstance(smiles, pandas.Series) else frame


if __name__ == "__main__":
    raise SystemExit(main())
