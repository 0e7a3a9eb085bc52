"""From the record of `schur-profile epoch` to its metrics, tables and plot."""

from itertools import product

from matplotlib.figure import Figure

from schur_profiling.harness.choices import BASELINE_KINDS, MODEL_VARIANTS
from schur_profiling.harness.report import BLUE, GRAY, ORANGE, Report, Row, format_number
from schur_profiling.harness.timing import summarize_samples

# Table 9 of the paper: Schur's epoch over that of Linmaps.
PAPER_RATIOS = {"zinc": 27.6 / 25.4, "NCI1": 11.5 / 9.5}
_COSTS = [("schur", "linmaps"), ("folded", "linmaps"), ("eager-schur", "eager-linmaps")]
_SPEED_UPS = [
    *((f"{kind}-{name}", name) for kind in BASELINE_KINDS for name in MODEL_VARIANTS),
    *((f"{kind}-schur", "folded") for kind in BASELINE_KINDS),
    ("gine", "schur"),
]


def build_report(title: str, record: Row) -> Report:
    rows = [row | _compute_metrics(row, record) for row in record["contenders"]]
    record = record | {"contenders": rows, "ratios": _compute_ratios(rows, record["data"])}
    epoch = "Epoch, extrapolated (s)" if record["extrapolated"] else "Epoch (s)"
    report = Report(record, title)
    report.add_table([_format_time_row(row, epoch) for row in rows])
    report.add_table([_format_work_row(row) for row in rows])
    report.add_table([_format_ratio_row(ratio) for ratio in record["ratios"]])
    report.add_notes(_list_notes(record))
    _plot_epochs(report.add_plot(10, 1.6 + 0.35 * len(rows)), rows, epoch)
    return report


def _compute_metrics(row: Row, record: Row) -> Row:
    steps = record["steps_per_epoch"]
    epoch, *phases = (
        summarize_samples(
            [seconds * steps / record["steps_per_round"] for seconds in part["round_seconds"]]
        )
        for part in (row, *row["phases"])
    )
    rate = row["flops_per_step"] * steps / epoch["median"]
    return {
        "label": f"{row['name']} {row['precision']}",
        "epoch_seconds": epoch,
        "phase_epoch_seconds": [phase["median"] for phase in phases if len(phases) > 1],
        "step_seconds": epoch["median"] / steps,
        "graphs_per_second": record["graphs"] / epoch["median"],
        "share_of_limit": rate / record["matmul_limits"][row["precision"]],
    }


def _compute_ratios(rows: list[Row], data: str) -> list[Row]:
    """Times are divided round by round, so that the machine's drift cancels."""
    ratios = []
    for names in _COSTS + _SPEED_UPS:
        is_cost = names in _COSTS
        numerators, denominators = ([row for row in rows if row["name"] == name] for name in names)
        for numerator, denominator in product(numerators, denominators):
            if is_cost and numerator["precision"] != denominator["precision"]:
                continue
            rounds = zip(numerator["round_seconds"], denominator["round_seconds"], strict=True)
            peaks = numerator["peak_bytes"], denominator["peak_bytes"]
            ratios.append(
                {
                    "of": numerator["label"],
                    "over": denominator["label"],
                    "time": summarize_samples([a / b for a, b in rounds]),
                    "peak_memory": peaks[0] / peaks[1] if all(peaks) else None,
                    "paper": PAPER_RATIOS.get(data) if is_cost else None,
                }
            )
    return ratios


def _format_time_row(row: Row, epoch: str) -> dict[str, str]:
    seconds = row["epoch_seconds"]
    return {
        "Implementation": row["label"],
        epoch: format_number(seconds["median"]),
        "Range": f"{format_number(seconds['least'])}-{format_number(seconds['most'])}",
        "Unfrozen / frozen (s)": " / ".join(map(format_number, row["phase_epoch_seconds"])),
        "Step (ms)": format_number(1e3 * row["step_seconds"]),
        "Graphs/s": format_number(row["graphs_per_second"]),
        "Set-up (s)": f"{row['set_up_seconds']:.2f}",
        "First round (s)": format_number(row["first_round_seconds"]),
    }


def _format_work_row(row: Row) -> dict[str, str]:
    def format_count(name: str) -> str:
        return f"{round(row[name], 2):,g}" if name in row else ""

    triton_count = f" ({format_count('triton_launches')} ours)" if "triton_launches" in row else ""
    return {
        "Implementation": row["label"],
        "Peak (MB)": format_number(row["peak_bytes"] and row["peak_bytes"] / 1e6),
        "GFLOP/step": format_number(row["flops_per_step"] / 1e9),
        "Of limit": f"{row['share_of_limit']:.1%}",
        "Launches/step": format_count("launches") + triton_count,
        "Syncs/step": format_count("synchronisations"),
        "Late compilations": format_count("late_preparations"),
    }


def _format_ratio_row(ratio: Row) -> dict[str, str]:
    time = ratio["time"]
    return {
        "Ratio": f"{ratio['of']} / {ratio['over']}",
        "Time": f"{time['median']:.3f}",
        "Range": f"{time['least']:.3f}-{time['most']:.3f}",
        "Paper": f"{ratio['paper']:.3f}" if ratio["paper"] else "",
        "Peak memory": format_number(ratio["peak_memory"]),
    }


def _list_notes(record: Row) -> list[str]:
    rows, rates = record["contenders"], record["matmul_limits"]
    limits = [f"{format_number(v / 1e9)} GFLOP/s in {p}" for p, v in rates.items()]
    notes = [
        f"Rounds: {len(rows[0]['round_seconds'])} after the first. Steps in a round: "
        f"{record['steps_per_round']}; in a turn: {record['steps_per_turn']}.",
        "All use Adam."
        if record["settings"]["optimizer"] == "adam"
        else "**The optimisers differ**: ours use Muon, and the baselines the cheaper Adam.",
        f"The measured matmul limit is {' and '.join(limits)}. GFLOP are the first batch's.",
        "Late compilations are those, and the CUDA graph captures, after the first round.",
    ]
    if fractions := [phase["share"] for row in rows for phase in row["phases"] if phase["frozen"]]:
        notes.append(f"Values are run means, with norms frozen in {fractions[0]:.0%} of epochs.")
    if record["machine"]["device_type"] != "cuda" and any("launches" in row for row in rows):
        notes.append("Launches and syncs are counted with no GPU; ours are the Triton path's.")
    for row in rows:
        if not row["loss_is_finite"]:
            notes.append(f"**The loss of {row['label']} was not finite**: its time is unreliable.")
    return notes


def _plot_epochs(figure: Figure, rows: list[Row], epoch: str) -> None:
    time, memory = figure.subplots(1, 2, sharey=True, width_ratios=(2, 1))
    labels = [row["label"] for row in rows]
    colors = [{"ours": BLUE, "gine": ORANGE}.get(row["kind"], GRAY) for row in rows]
    for label, color, row in zip(labels, colors, rows, strict=True):
        median, minimum, maximum = (row["epoch_seconds"][k] for k in ("median", "least", "most"))
        time.barh(label, median, color=color)
        time.hlines(label, minimum, maximum, color="black")
        text = format_number(median)
        time.annotate(text, (maximum, label), (4, 0), textcoords="offset points", va="center")
    peaks = [row["peak_bytes"] and row["peak_bytes"] / 1e6 for row in rows]
    bars = memory.barh(labels, [peak or 0 for peak in peaks], color=colors)
    memory.bar_label(bars, [format_number(peak) or "not measured" for peak in peaks], padding=4)
    time.invert_yaxis()
    for axes, name in ((time, f"{epoch}: median and range"), (memory, "Peak memory (MB)")):
        axes.set_xlabel(name)
        axes.margins(x=0.18)
        axes.spines[["top", "right"]].set_visible(False)
