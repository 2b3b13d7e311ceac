"""The results as Markdown tables and as a chart."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import mean, stdev

from matplotlib.figure import Figure

from benchmarks.accuracy.runs import SIDES
from benchmarks.accuracy.study import EPSILONS, Study
from benchmarks.accuracy.tasks import TASKS
from benchmarks.report import table

#: By recipe, then by side.
Studies = Mapping[str, Mapping[str, Study]]

_METRICS = {"auroc": "AUROC", "average_precision": "average precision", "accuracy": "accuracy"}
_STYLES = {"ours": ("#0072b2", "o"), "opacus": ("#e69f00", "s")}


def markdown(studies: Studies) -> str:
    scores, settings = [], []
    for recipe, sides in studies.items():
        for metric in TASKS[recipe].metrics:
            plain = _spread(_scores(sides["plain"], None, metric), metric)
            for side in _STYLES:
                cells = [_spread(_scores(sides[side], epsilon, metric), metric) for epsilon in EPSILONS]
                scores.append([f"`{recipe}`, {_METRICS[metric]}", SIDES[side], *cells, plain])
                plain = ""
        settings.append([f"`{recipe}`", *(_chosen(sides[side]) for side in _STYLES)])
    header = ["Recipe", "Trained with", *(f"ε = {epsilon:g}" for epsilon in EPSILONS), SIDES["plain"]]
    return f"{table(header, scores)}\n\n{table(['Recipe', *(SIDES[side] for side in _STYLES)], settings)}\n"


def draw(studies: Studies, path: Path) -> None:
    canvas = Figure(figsize=(2.7 * len(studies), 3), layout="constrained")
    for axes, (recipe, sides) in zip(canvas.subplots(1, len(studies), squeeze=False)[0], studies.items(), strict=True):
        task = TASKS[recipe]
        for side, (colour, marker) in _STYLES.items():
            points = {epsilon: scores for epsilon in EPSILONS if (scores := _scores(sides[side], epsilon))}
            low, middle, high = ([summary(scores) for scores in points.values()] for summary in (min, mean, max))
            axes.plot(list(points), middle, color=colour, marker=marker, markersize=4, label=SIDES[side])
            axes.fill_between(list(points), low, high, color=colour, alpha=0.15, linewidth=0)
        if plain := _scores(sides["plain"], None):
            axes.axhline(mean(plain), color="#8c8c8c", linestyle="--", label=SIDES["plain"])
        axes.set(title=f"{recipe}\n{task.dataset}", xlabel="ε", ylabel=_METRICS[task.metrics[0]], xscale="log")
        axes.set_xticks(EPSILONS, [f"{epsilon:g}" for epsilon in EPSILONS])
        axes.minorticks_off()
        axes.spines[["top", "right"]].set_visible(False)
    canvas.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    canvas.savefig(path, dpi=100)


def _scores(study: Study, epsilon: float | None, metric: str | None = None) -> list[float]:
    return study.scores(study.test_cell(epsilon), metric)


def _spread(scores: Sequence[float], metric: str) -> str:
    """The mean, and the standard deviation if there are several runs."""
    if not scores:
        return "–"
    scale, digits, sign = (100, 2, "%") if metric == "accuracy" else (1, 3, "")
    spread = f" ± {scale * stdev(scores):.{digits}f}" if len(scores) > 1 else ""
    return f"{scale * mean(scores):.{digits}f}{sign}{spread}"


def _chosen(study: Study) -> str:
    if not study.runs:
        return "–"
    cell = study.test_cell(None)
    factors = {"learning rate": cell.rate, "clip norm": cell.clip}
    return ", ".join(f"{name} × {factor:g}" for name, factor in factors.items() if factor != 1) or "the recipe's own"
