"""What GitHub makes of a summary: its own renderer, and the filters that it applies afterwards."""

import re
import unicodedata
from html.parser import HTMLParser
from xml.etree.ElementTree import TreeBuilder

import cmarkgfm
from cmarkgfm.cmark import Options

COMMENT_CHARACTERS = 65_536
OUR_TAGS = {"body", "h3", "h4", "p", "em", "code", "ul", "li", "details", "summary"}
OUR_TAGS |= {"table", "thead", "tbody", "tr", "th", "td"}

# Mentions, references, commits, emoji, math and addresses are found in all text that is not code.
FILTERED = re.compile(r"(?i)[@#$]|\b(gh|ghsa|cve|jira)-\w|[0-9a-f]{7}|:[\w+-]+:|://|www\.")
# The runners of GitHub Actions and of Azure Pipelines look for these on both output streams.
LOG_COMMAND = re.compile(r"^\s*::.*::|##\[|##vso\[", re.MULTILINE)


class _Parser(HTMLParser):
    def __init__(self):
        super().__init__()
        self.tree = TreeBuilder()

    def handle_starttag(self, tag, attributes):
        assert tag in OUR_TAGS
        assert attributes in ([], [("align", "right")])
        self.tree.start(tag, dict(attributes))

    def handle_endtag(self, tag):
        assert self.tree.end(tag).tag == tag

    def handle_data(self, data):
        self.tree.data(data)

    def handle_comment(self, data):
        raise AssertionError(f"a comment: {data}")


def to_html(markdown):
    """Raw HTML is let through, so that any that a model brought in would be seen."""
    options = Options.CMARK_OPT_UNSAFE | Options.CMARK_OPT_FOOTNOTES
    extensions = ["table", "autolink", "strikethrough", "tasklist"]
    return cmarkgfm.markdown_to_html_with_extensions(markdown, options, extensions)


def render(markdown):
    """Return the elements of a summary, once it is known to hold nothing that GitHub acts on."""
    assert len(markdown) < COMMENT_CHARACTERS
    assert not [c for c in markdown if unicodedata.category(c).startswith("C") and c != "\n"]
    assert not LOG_COMMAND.search(markdown)
    parser = _Parser()
    parser.feed(f"<body>{to_html(markdown)}</body>")
    body = parser.tree.close()
    for element in body.iter():
        assert not FILTERED.search(element.tail or "")
        assert element.tag == "code" or not FILTERED.search(element.text or "")
    assert body[0].tag == "h3"
    return body


def text(element):
    return "".join(element.itertext())


def texts(element, path):
    return [text(found) for found in element.findall(path)]


def rows(table):
    return [[text(cell) for cell in row] for row in table.findall("tbody/tr")]
