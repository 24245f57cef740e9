"""HTML as a tree, in which a string can only ever be text."""

import base64
import re
from collections.abc import Iterator, Sequence
from xml.etree.ElementTree import Element, tostring

from rich.text import Text

from ulpcheck.report.tables import Table

Content = Element | str | None

# Every rule is under .ulpcheck, and takes its ink from around it, so as to sit in a light or dark notebook.
STYLE = """
.ulpcheck { font: 14px/1.45 system-ui, sans-serif; max-width: 960px; overflow-wrap: anywhere }
.ulpcheck h1 { font-size: 1.6em; margin: .3em 0 }
.ulpcheck h2 { font-size: 1.25em; margin: 1.3em 0 .4em }
.ulpcheck h3 { font-size: 1em; margin: .4em 0 }
.ulpcheck p { margin: .4em 0 }
.ulpcheck a { color: inherit }
.ulpcheck table { border-collapse: collapse; margin: .5em 0; font-variant-numeric: tabular-nums }
.ulpcheck th, .ulpcheck td { padding: .15em .7em; text-align: left; border-bottom: 1px solid #8883 }
.ulpcheck th, .ulpcheck .number, .ulpcheck td[class] { white-space: nowrap }
.ulpcheck td { overflow-wrap: break-word }
.ulpcheck .number { text-align: right }
.ulpcheck .scroll { overflow-x: auto }
.ulpcheck pre { font: 12.5px/1.4 ui-monospace, monospace; white-space: pre-wrap; margin: .4em 0 }
.ulpcheck pre:not([class]) { text-indent: 6ch hanging each-line }
.ulpcheck pre.command { background: #8882; padding: .5em; user-select: all }
.ulpcheck .finding { border-left: 3px solid #d33; padding-left: .9em; margin: 1em 0 }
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
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def tag(name: str, /, *contents: Content, kind: str = "", **attributes: str) -> Element:
    """`kind` is the class."""
    attributes |= {"class": kind} if kind else {}
    element = Element(name, {key.replace("_", "-"): _printable(each) for key, each in attributes.items()})
    for each in contents:
        if isinstance(each, Element):
            element.append(each)
        elif each and len(element):
            element[-1].tail = (element[-1].tail or "") + _printable(each)
        elif each:
            element.text = (element.text or "") + _printable(each)
    return element


def table(data: Table) -> Element:
    """A cell's class has its verdict, if it has one."""

    def row(name: str, cells: Sequence[str | Text]) -> Iterator[Element]:
        for heading, cell in zip(data.headings, cells, strict=True):
            kinds = ["number" if heading in data.numeric else "", str(getattr(cell, "style", ""))]
            text = re.sub(" $", "\N{NO-BREAK SPACE}", str(cell))
            yield tag(name, text, kind=" ".join(kinds).strip())

    body = tag("tbody", *(tag("tr", *row("td", each)) for each in data.rows))
    return tag("div", tag("table", tag("thead", tag("tr", *row("th", data.headings))), body), kind="scroll")


def figure(png: bytes, oversampling: float, caption: str) -> Element:
    width = round(int.from_bytes(png[16:20]) / oversampling)  # from the PNG's header
    source = f"data:image/png;base64,{base64.b64encode(png).decode()}"
    return tag("figure", tag("img", src=source, width=str(width), alt=caption), tag("figcaption", caption))


def fragment(*contents: Content) -> str:
    return tostring(_root(contents), "unicode", method="html")


def document(title: str, *contents: Content) -> str:
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", title),
    )
    body = tag("body", _root(contents), style="max-width: 960px; margin: 1.5em auto; padding: 0 1em")
    return f"<!DOCTYPE html>\n{tostring(tag('html', head, body, lang='en'), 'unicode', method='html')}\n"


def _root(contents: tuple[Content, ...]) -> Element:
    """The other two classes stop a notebook's MathJax from reading dollar signs."""
    return tag("div", tag("style", STYLE), *contents, kind="ulpcheck tex2jax_ignore mathjax_ignore")


def _printable(text: str) -> str:
    """Such as a terminal's colour codes in an exception, or a file name that is not UTF-8."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)
