"""Charts as inline SVG. All text passes through ``escape``."""

import math
from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

Points = Sequence[tuple[float, float]]

COLOURS = ("#2a6fb0", "#e08214", "#1b9e77", "#8856a7", "#d0385c", "#66a61e", "#a6761d", "#555f6b")
PHASE_COLOURS = {"load": "#8fb8de", "compute": "#2a6fb0", "wait": "#f3c98b", "save": "#1b9e77"}
RESTART_COLOUR = "#d0385c"

_LEFT, _RIGHT, _TOP, _BOTTOM = 58, 14, 10, 36


def _ticks(low: float, high: float) -> list[float]:
    power = 10 ** math.floor(math.log10((high - low) / 5))
    step = power * next(factor for factor in (1, 2, 5, 10) if (high - low) / (power * factor) <= 6)
    return [index * step for index in range(math.ceil(low / step), math.floor(high / step) + 1)]


def _text(x: float, y: float, words: object, anchor: str = "middle") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(str(words))}</text>'


def legend(colours: Mapping[str, str]) -> str:
    keys = (f'<span><i style="background:{colour}"></i>{escape(name)}</span>' for name, colour in colours.items())
    return f'<p class="legend">{"".join(keys)}</p>'


class _Frame:
    def __init__(self, width: int, height: int, seconds: float) -> None:
        self.width, self.height, self.floor = width, height, height - _BOTTOM
        self._seconds = seconds or 1.0
        self.marks = [_text(self.x(tick), self.floor + 15, f"{tick:g}") for tick in _ticks(0, self._seconds)]
        self.marks.append(_text((width + _LEFT) / 2, height - 4, "seconds"))

    def x(self, seconds: float) -> float:
        return _LEFT + (self.width - _LEFT - _RIGHT) * seconds / self._seconds

    def restart(self, seconds: float, reason: str, top: float = _TOP, bottom: float | None = None) -> None:
        place = f'x1="{self.x(seconds):.1f}" x2="{self.x(seconds):.1f}" y1="{top}" y2="{bottom or self.floor}"'
        self.marks.append(f'<line class="restart" {place}><title>{escape(reason)}</title></line>')

    def svg(self, title: str) -> str:
        box = f'viewBox="0 0 {self.width} {self.height}" role="img" aria-label="{escape(title)}"'
        return f"<svg {box}>{''.join(self.marks)}</svg>"


def lines(title: str, series: Mapping[str, Points], restarts: Sequence[Mapping[str, Any]] = ()) -> str:
    if not (series := {name: points for name, points in series.items() if points}):
        return ""
    times, values = zip(*(point for points in series.values() for point in points), strict=True)
    ordered = sorted(values)
    # One diverging run must not flatten the rest.
    low, high = ordered[0], min(ordered[-1], 10 * abs(ordered[len(ordered) // 2]) or ordered[-1])
    margin = max((high - low) * 0.06, abs(high) * 1e-4, 1e-12)
    low, high, frame = low - margin, high + margin, _Frame(480, 250, max(times) * 1.02)

    def y(value: float) -> float:
        return float(frame.floor - (frame.floor - _TOP) * (min(value, high) - low) / (high - low))

    for tick in _ticks(low, high):
        frame.marks.append(
            f'<line class="grid" x1="{_LEFT}" x2="{frame.width - _RIGHT}" y1="{y(tick):.1f}" y2="{y(tick):.1f}"/>'
        )
        frame.marks.append(_text(_LEFT - 6, y(tick) + 4, f"{tick:.6g}", "end"))
    for each in restarts:
        frame.restart(each["seconds"], each["reason"])
    colours = dict(zip(series, COLOURS, strict=False))
    for name, colour in colours.items():
        places = [(f"{frame.x(seconds):.1f}", f"{y(value):.1f}") for seconds, value in series[name]]
        frame.marks.append(f'<polyline stroke="{colour}" points="{" ".join(map(",".join, places))}"/>')
        frame.marks += (
            f'<circle cx="{cx}" cy="{cy}" r="2.5" fill="{colour}"/>' for cx, cy in places if len(places) < 25
        )
    return f"<figure><figcaption>{escape(title)}</figcaption>{frame.svg(title)}{legend(colours)}</figure>"


def timeline(spans: Sequence[Mapping[str, Any]], ranks: Sequence[int], restarts: Sequence[Mapping[str, Any]]) -> str:
    """A row for each rank. Within a stretch of time, each phase's height is its share of it."""
    height = max(10, min(28, 420 // len(ranks)))
    tops = {rank: _TOP + row * height for row, rank in enumerate(ranks)}
    frame = _Frame(980, _TOP + len(ranks) * height + _BOTTOM, max(span["end"] for span in spans))
    frame.marks += (_text(_LEFT - 6, top + height / 2 + 3, f"rank {rank}", "end") for rank, top in tops.items())
    shapes: dict[str, list[str]] = {phase: [] for phase in PHASE_COLOURS}
    for span in (span for span in spans if span["rank"] in tops):
        left, bottom = round(frame.x(span["start"]), 1), tops[span["rank"]] + height - 3.0
        width, total = round(frame.x(span["end"]), 1) - left, sum(span[phase] for phase in shapes) or 1
        for phase in shapes:
            if (tall := (height - 3) * span[phase] / total) > 0.05:
                shapes[phase].append(f"M{left} {bottom:.1f}h{width:.1f}v-{tall:.1f}h-{width:.1f}z")
                bottom -= tall
    frame.marks += (
        f'<path fill="{PHASE_COLOURS[phase]}" d="{"".join(parts)}"/>' for phase, parts in shapes.items() if parts
    )
    for each in restarts:
        if each["rank"] is None:
            frame.restart(each["seconds"], each["reason"])
        elif each["rank"] in tops:
            frame.restart(each["seconds"], each["reason"], tops[each["rank"]], tops[each["rank"]] + height)
    return frame.svg("Each worker's time") + legend(PHASE_COLOURS | {"restart": RESTART_COLOUR})
