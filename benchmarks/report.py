"""Results as Markdown tables and a plot."""

import statistics

from matplotlib.figure import Figure

from benchmarks import projection
from benchmarks.scripts import BALANCED, EQUAL, ONE_PROCESS, SPLIT
from benchmarks.suites import MODELS, ONE_RANK, PASSES, PEERS, SUITES, TUNED

TITLES = {
    "unmodified": "An unmodified script: a step of ResNet-18 on 32 images of 128 px in all",
    "uneven": "One of 2 ranks shares its core: ResNet-18 on 32 images of 96 px in all",
    "uneven_loader": "One of 2 ranks shares its core: ResNet-18 on 32 images of 128 px in all",
    "step": "Whole step, one host",
    "optimizers": "Whole step with other optimizers, one host",
    "module": "Whole step of a Module, one host",
    "sync": "Gradient sync, one host",
    "efficiency": "A batch of ordinary size: ResNet-18, 32 images of 128 px on each rank",
    "idle": "Forward and backward, with the store idle",
    "gloo": "Gloo",
    "gigabit": "1 Gbit/s between network namespaces",
    "compression": "Compression and sharding at 1 Gbit/s",
    "traffic": "MB that the busiest rank sends in a sum of 12.6 MB, counted on its host's link",
    "delay": "1 Gbit/s with a round trip of 10 ms",
    "hosts": "Two hosts at 1 Gbit/s, with one and with two ranks each",
    "sizes": "One array, as bus bandwidth in MB/s",
    "scaling": "Ten times the tensors, and ten times the bytes",
    "sparse": "Embedding tables of 64 columns, 4,096 rows touched on each rank",
    "tables": "ShardedEmbedding: 10M rows of 32, and 4,096 new rows on each rank in each step",
    "table_memory": "A table of 10M rows of 32 with AdaGrad: peak above an idle rank's, in MB",
    "pipeline": "Pipeline, one thread a process",
    "batch_norm": "A step of ResNet-18, by images on each rank and their pixels a side",
    "slicing": "Tensor slicing, by sequences and their length, one thread a process",
    "memory": "Memory of the fullest rank, in MB",
    "weights": "Sharded weights: a step with Adam",
    "weights_memory": "Sharded weights: peak above an idle rank's, in MB",
    "accuracy": "Test accuracy of examples/digits.py, in percent",
}
STOCK_PEERS = [*PEERS, "hvd fp16", "hvd 1 group fp16", "one process"]


def write(results, folder):
    suites = results["suites"]
    parts = [
        "# Benchmark results",
        "Written by `make bench`. Times are medians in ms, ± half the interquartile range "
        "where there were five rounds or more. "
        "The speed-ups in brackets are over the best peer as it comes, and over the tuned Horovod.",
        *(section(name, results) for name in SUITES if name in suites),
    ]
    if {"gigabit", "compression", "traffic"} <= suites.keys():
        times = suites["gigabit"] + suites["compression"]
        text, header, rows = projection.project(times, suites["traffic"])
        parts += ["## Projection, not measured", text, _table(header, rows)]
    (folder / "tables.md").write_text("\n\n".join(parts) + "\n")
    if "step" in suites:
        _plot(suites["step"], folder / "speed.png")


def section(name, results):
    rows = results["suites"][name]
    body = {
        "unmodified": _gains_of_splitting,
        "traffic": _bytes_by_ranks,
        "uneven": _gain_of_balance,
        "uneven_loader": _gain_of_balance,
        "sizes": _bandwidths,
        "memory": _memory,
        "weights_memory": _memory,
        "table_memory": _table_memory,
        "accuracy": _accuracy,
    }.get(name, _times)(rows)
    addenda = {"gigabit": _rate, "compression": _traffic, "hosts": _link, "efficiency": _efficiency}
    if more := addenda.get(name):
        body += "\n\n" + more(rows)
    rounds = min(len(row.get("turns", ())) for row in rows)
    conditions = results["machines"][name] + (f"; {rounds} rounds" if rounds else "")
    return f"## {TITLES[name]}\n\n{conditions}.\n\n{body}"


def _by_case(rows):
    cases = {}
    for row in rows:
        case = row["measure"], row["workload"], row["optimizer"]
        cases.setdefault(case, {})[row["contender"]] = row
    return cases


def _best(results, names):
    return min((results[name]["ms"] for name in names if name in results), default=None)


def _time(row):
    """The quartiles of a few turns would come from two of them."""
    text = f"{row['ms']:.{0 if row['ms'] >= 100 else 1 if row['ms'] >= 10 else 2}f}"
    return f"{text} ±{row['spread'] / 2:.0%}" if len(row["turns"]) >= 5 else text


def _times(rows):
    def cell(name, results):
        if name not in results:
            return ""
        ms, peers = results[name]["ms"], (_best(results, STOCK_PEERS), _best(results, TUNED))
        gains = ", ".join(f"{peer / ms:.2f}x" for peer in peers if peer)
        text = _time(results[name])
        ours = name.startswith(("ours", "2 stages", "2 slices", "half the batch")) and not any(
            size in name for size in ("10x", "1M rows")
        )
        return f"{text} (**{gains}**)" if ours and gains else text

    names = list(dict.fromkeys(row["contender"] for row in rows))
    lines = []
    for (measure, workload, optimizer), results in _by_case(rows).items():
        label = f"{measure}: {workload}{' bytes' if measure == 'sum' else ''}"
        label += f", {optimizer}" if measure in ("step", "module step", "series", "update") else ""
        lines.append([label, *(cell(name, results) for name in names)])
    return _table(["", *names], lines)


def _gains_of_splitting(rows):
    lines = []
    for (_, workload, _), results in _by_case(rows).items():
        split = results[SPLIT]["ms"]
        cells = list(map(_time, results.values()))
        gains = [
            f"**{r['ms'] / split:.2f}x**" for name, r in results.items() if name in ONE_PROCESS
        ]
        lines.append([workload, *cells, *gains])
    return _table(["", *results, "gain over one core", "gain over two threads"], lines)


def _gain_of_balance(rows):
    (results,) = _by_case(rows).values()
    gain = results[EQUAL]["ms"] / results[BALANCED]["ms"]
    line = [rows[0]["workload"], *map(_time, results.values()), f"**{gain:.2f}x**"]
    return _table(["", *results, "gain, of a possible 1.5x"], [line])


def _bandwidths(rows):
    """On 2 ranks, an allreduce's bus bandwidth is its bytes over its time."""
    cases = _by_case(rows)
    lines = [
        [f"{size:,}", *(f"{size / r['ms'] / 1000:.4g} ({r['ms']:.3g} ms)" for r in found.values())]
        for (_, size, _), found in cases.items()
    ]
    return _table(["bytes", *next(iter(cases.values()))], lines)


def _rate(rows):
    cases = _by_case(rows)
    sync = cases["sync", "resnet50", "sgd"]["ours"]
    rate = 8 * sync["bytes"] / sync["ms"] / 1e6
    text = f"Our sync carries gradients at {rate:.0%} of the link's rate."
    for (measure, model, _), results in cases.items():
        if measure == "series":
            ratio = results["ours"]["ms"] / results["ours"]["bytes"] * sync["bytes"] / sync["ms"]
            text += f" A step of {model} takes {ratio:.2f} times as long as its bytes do."
    return text


def _traffic(rows):
    steps = _by_case(rows)["step", "resnet50", "adam"]
    lines = [
        [name, f"{row['sent'] / 1e6:.2f}", f"{steps['ours']['sent'] / row['sent']:.1f}x"]
        for name, row in steps.items()
        if name.startswith("ours") and "sharded" not in name
    ]
    return _table(["ResNet-50", "MB sent in a step", "fewer than uncompressed"], lines)


def _bytes_by_ranks(rows):
    plain = {row["ranks"]: row["on_link"] for row in rows if row["contender"] == "ours"}
    lines = {}
    for row in rows:
        cell = f"{row['on_link'] / 1e6:.2f} ({row['on_link'] / plain[row['ranks']]:.1%})"
        lines.setdefault(row["contender"], [row["contender"]]).append(cell)
    return _table(["ranks", *plain], lines.values())


def _link(rows):
    lines = [[row["contender"], f"{row['on_link'] / 1e6:.1f}"] for row in rows]
    return _table(["ResNet-50", "MB on the first host's link in a step"], lines)


def _efficiency(rows):
    alone = next(row["ms"] for row in rows if row["contender"] == ONE_RANK)
    lines = [
        [r["contender"], f"{alone / r['ms']:.0%}"]
        for r in rows
        if r["contender"] not in (ONE_RANK, PASSES)
    ]
    return _table(["", "scaling efficiency: one rank's time over that of two"], lines)


def _memory(rows):
    def megabytes(row, key):
        return f"{row[key] / 1e6:.0f}" if key in row else ""

    lines = [[r["what"], r["ranks"], megabytes(r, "held"), megabytes(r, "peak")] for r in rows]
    return _table(["", "ranks", "held", "peak"], lines)


def _table_memory(rows):
    keys = "share", "training", "saving", "resuming"
    lines = [
        [row["what"], row["ranks"], *(f"{row[k] / 1e6:.0f}" if k in row else "" for k in keys)]
        for row in rows
    ]
    return _table(["", "ranks", "1/N of the table and its state", *keys[1:]], lines)


def _accuracy(rows):
    lines = [
        [row["compression"], f"{statistics.mean(row['scores']):.2f}", *row["scores"]]
        for row in rows
    ]
    seeds = [f"seed {seed}" for seed in range(len(rows[0]["scores"]))]
    return _table(["compression", "mean", *seeds], lines)


def _table(header, lines):
    rows = [header, ["---"] * len(header), *lines]
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in rows)


def _plot(rows, file):
    cases = _by_case(rows)
    figure = Figure(figsize=(11, 3), layout="constrained")
    figure.suptitle("A training step with Adam on 2 ranks, in ms (shorter is better)")
    for axes, model in zip(figure.subplots(1, len(MODELS), sharey=True), MODELS):
        results = cases["step", model, "adam"]
        colours = [
            "tab:blue" if "ours" in name else "dimgray" if name in PEERS + TUNED else "lightgray"
            for name in results
        ]
        bars = axes.barh(list(results), [row["ms"] for row in results.values()], color=colours)
        axes.bar_label(bars, fmt=lambda ms: f"{ms:.{0 if ms >= 10 else 1}f}", padding=2)
        axes.set(title=model, xticks=[], ylim=(len(results) - 0.5, -0.5))
        axes.margins(x=0.2)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(file, dpi=90)
