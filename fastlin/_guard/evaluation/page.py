"""An evaluation as one HTML page, with no scripts and nothing to fetch."""

import html
import math

from .figures import OWN, Chart, Figures
from .tables import Table, heading, printable, tables

#: Each curve's colour, and its dashes. The guard's own are solid.
STYLES = {
    "risk": ("#d9661f", ()),
    "novelty": ("#2477c4", ()),
    "guard": ("#2477c4", ()),
    "softmax": ("#85898f", (4, 2)),
    "kNN": ("#1c9a77", (1, 1.5)),
    "Mahalanobis": ("#a85fb5", (4, 1.5, 1, 1.5)),
    "raw Mahalanobis": ("#85898f", (4, 2)),
}
#: A curve of more points than this has no markers.
MARKED = 20
#: The rows of a table that show before it is unfolded.
_SHOWN = 12
#: On a phone, a table of more columns than this has its headers on their side.
_UPRIGHT = 4
#: The edges of a chart's plotting area, in a picture of 340 by 250.
_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 322, 8, 208
_CSS = """
:root{color-scheme:light dark;--ink:#1d232b;--soft:#5b6572;--line:#dde1e6;--tint:#f3f6fa;
--paper:#fff}
@media(prefers-color-scheme:dark){:root{--ink:#e6e9ee;--soft:#a0a9b5;--line:#363d47;--tint:#1f252d;
--paper:#14181d}}
body{margin:0 auto;padding:24px 16px 48px;max-width:1020px;font:16px/1.5 system-ui,sans-serif;
color:var(--ink);background:var(--paper)}
h1{font-size:1.7em;margin:0}h2{font-size:1.15em;margin:1.8em 0 0}
p{margin:.2em 0 .7em;color:var(--soft)}
li,figcaption{overflow-wrap:anywhere}li{margin:.4em 0}
.findings{background:var(--tint);border-radius:8px;padding:.6em 1em .6em 2em}
.notes{color:var(--soft);padding-left:2em}
.wide{overflow-x:auto}
table{border-collapse:collapse;font-variant-numeric:tabular-nums;min-width:min(100%,32em)}
th,td{padding:.35em .7em;border-bottom:1px solid var(--line);text-align:right}
td{white-space:nowrap}
thead th{color:var(--soft);font-size:.88em;font-weight:600;vertical-align:bottom}
tr>:first-child{text-align:left;position:sticky;left:0;background:var(--paper);padding-left:0}
tbody th{font-weight:400;overflow-wrap:anywhere;min-width:5em;max-width:20em}
thead .own{color:var(--ink)}.own{background:var(--tint)}
summary{cursor:pointer;margin:.6em 0;color:var(--soft)}
.charts{display:grid;grid-template-columns:repeat(auto-fill,minmax(280px,1fr));gap:24px 20px;
margin-top:.6em}
figure{margin:0}figcaption{font-weight:600}
svg text{font-size:12px;fill:var(--soft)}svg line{stroke:var(--line)}
svg .diagonal{stroke:var(--soft);stroke-width:.6}
.key{display:flex;flex-wrap:wrap;gap:0 .9em;justify-content:center;font-size:.82em}
@media(max-width:560px){table{font-size:.84em}th,td{padding:.35em .4em}
.many{font-size:.74em}.many th,.many td{padding:.4em .25em}
.many thead th+th span{writing-mode:vertical-rl;rotate:180deg;white-space:nowrap}}
"""


def page(figures: Figures) -> str:
    parts = [
        '<!doctype html><html lang="en"><head><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width,initial-scale=1">',
        '<meta http-equiv="Content-Security-Policy" '
        "content=\"default-src 'none'; style-src 'unsafe-inline'\">",
        f"<title>Guard evaluation</title><style>{_CSS}</style></head><body>",
        f"<h1>Guard evaluation</h1><p>{heading(figures)}</p>",
        _list("findings", figures.findings),
        _list("notes", figures.notes),
        *map(_section, tables(figures)),
        '<h2>Curves</h2><div class="charts">',
        *map(_chart, figures.charts),
        "</div></body></html>",
    ]
    return "\n".join(parts) + "\n"


def _text(text: str) -> str:
    return html.escape(printable(text))


def _list(kind: str, sentences: list[str]) -> str:
    items = "".join(f"<li>{_text(sentence)}</li>" for sentence in sentences)
    return items and f'<ul class="{kind}">{items}</ul>'


def _section(table: Table) -> str:
    count = len(table.rows)
    shown = count if count <= 2 * _SHOWN else _SHOWN + 1
    section = f"<h2>{table.title}</h2><p>{table.caption}</p>{_table(table, range(1, shown))}"
    if shown == count:
        return section
    rest = _table(table, range(shown, count))
    return f"{section}<details><summary>{count - shown:,} more</summary>{rest}</details>"


def _table(table: Table, rows: range) -> str:
    header = table.rows[0]
    marks = [' class="own"' * (title in OWN) for title in header]
    head = "".join(
        f"<th{mark}><span>{title}</span></th>" for mark, title in zip(marks, header, strict=True)
    )
    body = ""
    for r in rows:
        body += f'<tr><th scope="row"><bdi>{_text(table.rows[r][0])}</bdi></th>'
        for c, cell in enumerate(table.rows[r][1:], 1):
            body += f"<td{marks[c]}>{f'<b>{cell}</b>' if (r, c) in table.best else cell}</td>"
        body += "</tr>\n"
    many = ' class="many"' * (len(header) > _UPRIGHT)
    whole = f"<table{many}><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"
    return f'<div class="wide">{whole}</div>'


def _ticks(values: list[float]) -> list[float]:
    """Round numbers from 0 to the largest of `values`, or just past it."""
    most = max(1e-3, *values)
    power = 10 ** math.floor(math.log10(most / 5))
    step = next(power * factor for factor in (1, 2, 5, 10) if 5.001 * power * factor >= most)
    return [step * i for i in range(math.ceil(most / step - 1e-6) + 1)]


def _chart(chart: Chart) -> str:
    across, up = (_ticks([v for xy in chart.curves.values() for v in xy[axis]]) for axis in (0, 1))

    def x(value: float) -> str:
        return f"{_LEFT + (_RIGHT - _LEFT) * value / across[-1]:.1f}"

    def y(value: float) -> str:
        return f"{_BOTTOM - (_BOTTOM - _TOP) * value / up[-1]:.1f}"

    marks, key = [], ""
    for tick in across:
        marks.append(f'<line x1="{x(tick)}" x2="{x(tick)}" y1="{_TOP}" y2="{_BOTTOM}"/>')
        marks.append(f'<text x="{x(tick)}" y="224" text-anchor="middle">{100 * tick:g}%</text>')
    for tick in up:
        marks.append(f'<line x1="{_LEFT}" x2="{_RIGHT}" y1="{y(tick)}" y2="{y(tick)}"/>')
        marks.append(f'<text x="51" y="{y(tick)}" dy="4" text-anchor="end">{100 * tick:g}%</text>')
    if chart.diagonal:
        end = min(across[-1], up[-1])
        marks.append(
            f'<line class="diagonal" x1="{x(0)}" y1="{y(0)}" x2="{x(end)}" y2="{y(end)}"/>'
        )
    for name, curve in reversed(chart.curves.items()):
        colour, dashes = STYLES[name]
        pen = f'fill="none" stroke="{colour}" stroke-width="2"'
        pen += f' stroke-dasharray="{" ".join(str(2 * dash) for dash in dashes)}"' * bool(dashes)
        points = [(x(a), y(b)) for a, b in zip(*curve, strict=True)]
        marks.append(f'<polyline {pen} points="{" ".join(map(",".join, points))}"/>')
        if len(points) <= MARKED:
            marks += [f'<circle cx="{a}" cy="{b}" r="3" fill="{colour}"/>' for a, b in points]
        key = f'<span><svg width="22" height="8"><path d="M0 4H22" {pen}/></svg> {name}</span>{key}'
    return (
        f"<figure><figcaption>{_text(chart.title)}</figcaption>"
        f'<svg viewBox="0 0 340 250" role="img" aria-label="{chart.up} against {chart.across}">'
        f'{"".join(marks)}<text x="189" y="243" text-anchor="middle">{chart.across}</text>'
        f'<text transform="translate(11 108) rotate(-90)" text-anchor="middle">{chart.up}</text>'
        f'</svg><div class="key">{key}</div></figure>'
    )
