import runpy
from pathlib import Path

EXAMPLES = Path(__file__).parents[1] / "examples"


def run_example(name):
    return runpy.run_path(str(EXAMPLES / name))["main"]()


def test_gine_with_rings_halves_constant_baseline_error():
    assert run_example("gine_with_rings.py") < 0.5


def test_cin_on_kernels_distinguishes_wl_equivalent_molecules():
    assert run_example("cin_on_kernels.py") < 0.1


def test_custom_template_returns_expected_instance_counts():
    assert run_example("custom_template.py") == [[1, 1, 0, 0], [0, 1, 2, 0]]
