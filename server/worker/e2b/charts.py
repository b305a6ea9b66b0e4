"""The data of a matplotlib figure, in the shape of E2B's `Result.chart`."""

from __future__ import annotations

import re
from typing import Any

UNIT = re.compile(r".*[(\[](.+)[)\]]\s*")
MOST_POINTS = 50_000


def label_of(artist: Any, unnamed: str) -> str:
    label = artist.get_label()
    return label if label and not label.startswith("_") else unnamed


def of_axis(name: str, axis: Any) -> dict[str, Any]:
    label = axis.get_label_text()
    unit = UNIT.fullmatch(label)
    return {
        f"{name}_label": label or None,
        f"{name}_unit": unit[1] if unit else None,
        f"{name}_ticks": [float(tick) for tick in axis.get_ticklocs()],
        f"{name}_tick_labels": [text.get_text() for text in axis.get_ticklabels()],
        f"{name}_scale": axis.get_scale(),
    }


def bars_of(axes: Any, containers: list[Any]) -> list[dict[str, Any]]:
    bars = []
    for number, container in enumerate(containers):
        upright = container.orientation != "horizontal"
        axis = axes.xaxis if upright else axes.yaxis
        ticks = list(zip(axis.get_ticklocs(), axis.get_ticklabels(), strict=False))
        for bar, value in zip(container, container.datavalues, strict=True):
            centre = bar.get_center()[0 if upright else 1]
            _, label = min(
                ((abs(at - centre), text.get_text()) for at, text in ticks), default=(0, "")
            )
            group = label_of(container, f"Group {number}")
            bars.append({"label": label, "group": group, "value": float(value)})
    return bars


def elements_of(axes: Any) -> tuple[str, list[dict[str, Any]]]:
    def kind(artists: Any, name: str) -> list[Any]:
        return [artist for artist in artists if type(artist).__name__ == name]

    if wedges := kind(axes.patches, "Wedge"):
        return "pie", [
            {"label": w.get_label(), "angle": float(abs(w.theta2 - w.theta1)), "radius": w.r}
            for w in wedges
        ]
    if containers := kind(axes.containers, "BarContainer"):
        return "bar", bars_of(axes, containers)
    clouds = kind(axes.collections, "PathCollection")
    series = [(c, c.get_offsets()) for c in clouds] or [(s, s.get_xydata()) for s in axes.lines]
    if not series or sum(len(points) for _, points in series) > MOST_POINTS:
        return "unknown", []
    return "scatter" if clouds else "line", [
        {"label": label_of(artist, f"Group {number}"), "points": points.tolist()}
        for number, (artist, points) in enumerate(series)
    ]


def of_axes(axes: Any) -> dict[str, Any]:
    kind, elements = elements_of(axes)
    chart = {"type": kind, "title": axes.get_title() or None, "elements": elements}
    return chart | of_axis("x", axes.xaxis) | of_axis("y", axes.yaxis)


def describe(figure: Any) -> dict[str, Any] | None:
    """The figure must have been drawn, which gives its ticks their labels."""
    charts = [of_axes(axes) for axes in figure.axes]
    if len(charts) <= 1:
        return charts[0] if charts else None
    title = figure.texts[0].get_text() if figure.texts else None
    return {"type": "superchart", "title": title, "elements": charts}
