"""HTML elements, in which a plain string can only ever be text."""

import base64
import html
import re
from collections.abc import Iterator, Sequence

from rich.text import Text

from ulpcheck.report.tables import Table

# Every rule is under .ulpcheck, and takes its ink from around it, so as to sit in a light or dark notebook.
_STYLE = """
.ulpcheck { font: 14px/1.45 system-ui, sans-serif; max-width: 960px; overflow-wrap: anywhere }
.ulpcheck p { margin: .3em 0; white-space: pre-wrap }
.ulpcheck table { border-collapse: collapse; display: block; overflow-x: auto; margin: .8em 0 }
.ulpcheck th, .ulpcheck td { padding: .15em .7em; text-align: left; border-bottom: 1px solid #8883 }
.ulpcheck th, .ulpcheck td, .ulpcheck caption { white-space: nowrap; font-variant-numeric: tabular-nums }
.ulpcheck .number { text-align: right }
.ulpcheck pre { font: 12.5px/1.4 ui-monospace, monospace; white-space: pre-wrap; margin: .4em 0 }
.ulpcheck pre:not([class]) { text-indent: 6ch hanging each-line }
.ulpcheck pre.command { background: #8882; padding: .5em; user-select: all }
.ulpcheck details { border-bottom: 1px solid #8883; padding: .3em 0 }
.ulpcheck summary { cursor: pointer }
.ulpcheck figure { margin: .6em 0 }
.ulpcheck img { max-width: 100%; height: auto }
.ulpcheck figcaption, .ulpcheck .aside { opacity: .75; font-size: .92em }
.ulpcheck .fail { color: #d33; font-weight: 600 }
.ulpcheck .inconclusive { color: #b3b; font-weight: 600 }
.ulpcheck .known { color: #a87400 }
.ulpcheck .pass { color: #284 }
.ulpcheck .stopped { color: #888 }
"""
_HEAD = """<!DOCTYPE html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
"""
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


class Html(str):
    """Markup, which is not escaped again."""


def tag(name: str, /, *contents: str, kind: str = "", **attributes: str) -> Html:
    """`kind` is the class."""
    attributes |= {"class": kind} if kind else {}
    start = "".join([name, *(f' {key}="{_escaped(value)}"' for key, value in attributes.items())])
    inside = "".join(each if isinstance(each, Html) else _escaped(each) for each in contents)
    return Html(f"<{start}>" if name == "img" else f"<{start}>{inside}</{name}>")


def table(data: Table) -> Html:
    """A cell's class has its verdict, if it has one."""

    def row(name: str, cells: Sequence[str | Text]) -> Iterator[Html]:
        for heading, cell in zip(data.headings, cells, strict=True):
            kinds = ["number" if heading in data.numeric else "", str(getattr(cell, "style", ""))]
            yield tag(name, re.sub(" $", "\N{NO-BREAK SPACE}", str(cell)), kind=" ".join(kinds).strip())

    body = [tag("tr", *row("td", each)) for each in data.rows]
    return tag("table", tag("caption", data.caption), tag("tr", *row("th", data.headings)), *body)


def section(title: str, verdict: str, body: Sequence[Html]) -> Html:
    """It is folded, unless it holds a failure."""
    summary = tag("summary", tag("span", verdict, kind=verdict), f" {title}")
    return tag("details", summary, *body, **({"open": ""} if verdict == "fail" else {}))


def figure(png: bytes, caption: str) -> Html:
    source = f"data:image/png;base64,{base64.b64encode(png).decode()}"
    return tag("figure", tag("img", src=source, alt=caption), tag("figcaption", caption))


def fragment(*contents: str) -> Html:
    """The other two classes stop a notebook's MathJax from reading dollar signs."""
    return tag("div", tag("style", Html(_STYLE)), *contents, kind="ulpcheck tex2jax_ignore mathjax_ignore")


def document(title: str, contents: Html) -> str:
    body = tag("body", contents, style="max-width: 960px; margin: 1.5em auto; padding: 0 1em")
    return f"{_HEAD}{tag('title', title)}{body}</html>\n"


def _escaped(text: str) -> str:
    """A terminal's colour codes in an exception are spelt out, and so is a file name that is not UTF-8."""
    return html.escape(_UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text))
