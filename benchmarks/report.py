"""Results as Markdown."""

from statistics import median
from typing import Any


def table(header: list[str], lines: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *lines])


def report(run: dict[str, Any]) -> str:
    results = run["results"]
    names = [name for name in run["engines"] if any(name in result["engines"] for result in results)]
    header = ["Work", "Precision", "Unit", *names, "Ratio (range)", "Share of limit", "Repeated 4-grams"]
    limits = {
        key: median(each[key] for result in results for each in result["limits"]) / 1e9
        for key in ("bandwidth", "float32", "int8")
    }
    machine = (
        f"{run['processor']}; threads: {run['threads']}; rounds: {run['rounds']}. Measured limits: "
        f"{limits['bandwidth']:,.0f} GB/s, {limits['float32']:,.0f} GFLOP/s in float32, {limits['int8']:,.0f} Gop/s in "
        "int8. The ratio is Mirada's to the fastest peer, which is in bold. The limit is that of one token at a time, "
        "so with drafting the share can pass 100%."
    )
    notes = [
        f"- {each['row']}, {each['precision']}: {'; '.join(map(_note, each['engines'].items()))}" for each in results
    ]
    legend = "Settings, and in brackets the agreement with transformers in float32:"
    return "\n\n".join([table(header, [_line(each, names) for each in results]), machine, legend, "\n".join(notes)])


def _line(result: dict[str, Any], names: list[str]) -> list[str]:
    ratios, shares = result["ratios"], result["shares"]
    return [
        result["title"],
        result["precision"],
        result["unit"],
        *(_rate(result["engines"].get(name), name == result["fastest_peer"]) for name in names),
        f"{median(ratios):.2f}× ({min(ratios):.2f}–{max(ratios):.2f})" if ratios else "–",
        f"{median(shares):.0%}" if shares else "–",
        f"{result['repeated']:.1%}" if "repeated" in result else "–",
    ]


def _rate(engine: dict[str, Any] | None, bold: bool) -> str:
    if not engine or engine["problem"]:
        return "unavailable" if engine else "–"
    rate = median(engine["rates"])
    text = f"{rate:,.{0 if rate >= 100 else 1}f}"
    return f"**{text}**" if bold else text


def _note(named: tuple[str, dict[str, Any]]) -> str:
    name, engine = named
    if engine["problem"]:
        return f"{name} unavailable ({engine['problem']})"
    settings = " ".join(f"{key}={value}" for key, value in engine["settings"].items())
    agreement = "unchecked" if engine["agreement"] is None else f"{engine['agreement']:.3f}"
    return f"{name} `{settings}` ({agreement})"
