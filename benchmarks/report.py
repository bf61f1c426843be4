"""Markdown tables, and the folder from which the docs include them."""

from collections.abc import Iterable, Sequence

from benchmarks.runner import ROOT, Run

RESULTS = ROOT / "docs" / "results"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join("| " + " | ".join(map(str, line)) + " |\n" for line in lines)


def rounded(value: float) -> str:
    """Three significant digits, which is already more than timings deserve."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def seconds(result: Run) -> str:
    return rounded(result.seconds) if result.finished else f"stopped at {result.cap}"


def slowdown(result: Run, ours: Run) -> str:
    return ("" if result.finished else "over ") + rounded(result.seconds / ours.seconds) + "×"


def megabytes(result: Run, key: str = "peak") -> str:
    return f"{result[key]:,.0f}" if result.finished else ""
