"""Whatever is given to a summary stays text, and the summary stays short."""

import random
import warnings

import pytest

from modelfmt import markdown
from modelfmt.errors import DamagedFileError, ModelWarning, warn
from modelfmt.markdown import MAX_CHARACTERS, MAX_ROWS, Code, Summary
from modelfmt.terminal import printable
from tests.markdown.github import COMMENT_CHARACTERS, render, rows, text, texts

PIECES = [
    *"\\`*_{}[]()<>#+-=.,;:!?|~$@&'\"/%^ ",
    *["  ", "    ", "\n", "\n\n", "\r", "\t", "\0", "\x1b[2J", "\x85", "\u2028", "\xa0", "\ud800"],
    *["\u202e", "\u2066", "\u200b", "\ufeff", "\\|", "``", "```", "~~", "**", "$$", "$`x`$"],
    *["word", "a", "1", "1.", "2)", "12,345", "top-1", "层", "é", "->", ">=", "---", "===", "# "],
    *["<b>", "<img src=x>", "</details>", "</summary>", "</code>", "<!--", "&amp;", "&#64;"],
    *["[a](b)", "![a](b)", "[a]: b", "[^1]", "[x]", "[ ]", "[!NOTE]", "<http://example.com>"],
    *["https://example.com", "www.example.com", "a@example.com", "mailto:", "@octocat", "@a/b"],
    *["#123", "GH-123", "a/b#1", "CVE-2021-44228", "a5c3785", "deadbeef", "1234567", ":tada:"],
    *["JIRA-7", "GHSA-cfgh-jmpq-rvwx", "::error::", "::stop-commands::x", "##[error]", "##["],
]


def hostile_texts(seed, count):
    chooser = random.Random(seed)
    for _ in range(count):
        yield chooser.choice(["", " "]).join(chooser.choices(PIECES, k=chooser.randint(1, 6)))


def everywhere(value):
    summary = Summary("diff")
    summary.verdict(value, passed=None)
    summary.warn([value])
    for section in (summary, summary.fold(value)):
        section.paragraph(value)
        section.bullets([value, "last"], title=value)
        section.table((value, "b"), [(value, Code(value)), ("c", "d")])
    return summary.render()


def outline(element):
    return [(child.tag, outline(child)) for child in element if child.tag != "code"]


@pytest.mark.parametrize("seed", range(4))
def test_any_text_is_shown_as_it_is_and_changes_no_structure(seed):
    expected_outline = outline(render(everywhere("word")))
    for value in [*PIECES[seed::4], *hostile_texts(seed, 500)]:
        shown = printable(value).strip()
        if not shown or ("://" in value and set(value) & set("@?#")):  # It loses its credentials.
            render(everywhere(value))
            continue
        body = render(everywhere(value))
        assert outline(body) == expected_outline, value
        assert texts(body, "h3") == [printable(f"diff: {value}").rstrip()]
        assert texts(body, "details/summary") == [shown]
        for section in (body, body.find("details")):
            found = [text(section.find(path)) for path in ("p", "h4", "ul/li", "table//th")]
            assert [*found, *rows(section.find("table"))[0]] == [shown] * 6


def test_ordinary_words_stay_plain_and_names_become_code():
    summary = Summary("check")
    summary.verdict("1 of 1,024 files failed (top-1 is 12.5%)", passed=False)
    summary.bullets(["models/a.bin: [1, 3] -> [1, 4]; try `--infer`.", Code("image")])
    assert summary.render() == (
        "### ❌ check: 1 of 1,024 files failed (top-1 is 12.5%)\n\n"
        "- `models/a.bin`: `[1, 3]` -> `[1, 4]`; try `--infer`.\n- `image`\n\n"
    )


def test_advice_in_backticks_stays_one_piece_of_code():
    summary = Summary("readmodel")
    summary.paragraph("try `--infer --shape input=...`")
    assert texts(render(summary.render()), "p/code") == ["--infer --shape input=..."]


def test_a_long_message_keeps_its_file_and_its_reason():
    summary = Summary("check")
    summary.warn([f"a.tflite: {'name, ' * 200}and 9 more: LiteRT refuses this file"])
    [warning] = texts(render(summary.render()), "ul/li")
    assert warning.startswith("a.tflite: name")
    assert warning.endswith("LiteRT refuses this file")
    assert len(warning) <= 500


def test_a_long_table_is_cut_with_a_count():
    summary = Summary("diff")
    summary.table(["number"], ([number] for number in range(10_000)))
    body = render(summary.render())
    assert rows(body.find("table")) == [[str(number)] for number in range(MAX_ROWS)]
    assert texts(body, "p") == [f"{10_000 - MAX_ROWS:,} more rows not shown."]


@pytest.mark.parametrize("piece", ["word ", "| ", "<", "`", "\0", "([", "层"])
def test_four_summaries_fit_in_a_comment_whatever_they_hold(piece):
    value = piece * 2000
    summary = Summary("diff")
    summary.verdict(value, passed=False)
    summary.table(["a", "b"], [[value, value]] * 60)
    summary.warn(["a warning"])
    for _ in range(100):
        summary.fold(value).bullets([value] * 2)
    assert len(summary.render()) <= MAX_CHARACTERS <= COMMENT_CHARACTERS / 4
    body = render(summary.render())
    assert texts(body, "ul/li") == ["a warning"]
    assert text(body[-1]) == f"{100 - len(body.findall('details'))} more sections not shown."


def test_what_is_empty_is_left_out():
    summary = Summary("fit")
    summary.verdict("done", passed=True)
    summary.bullets([], title="Problems")
    summary.fold("Detail").table(["a"], [])
    assert summary.render() == "### ✅ fit: done\n\n"


def test_summaries_can_follow_one_another():
    table, bullets = Summary("a"), Summary("b")
    table.table(["a"], [["b"]])
    bullets.bullets(["c"])
    parts = [everywhere("word"), table.render(), bullets.render(), everywhere("`")]
    assert outline(render("".join(parts))) == [e for part in parts for e in outline(render(part))]


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        (DamagedFileError("it is cut", file="a.bin"), "a.bin: it is cut"),
        (OSError("https://me:secret@example.com/a is gone"), "https://example.com/a is gone"),
        (KeyboardInterrupt(), "It was interrupted."),
    ],
)
def test_an_error_replaces_the_summary_but_not_its_warnings(capsys, error, reason):
    def work():
        with markdown.summarize("diff") as summary:
            summary.verdict("no change", passed=True)
            warn("it is old")
            raise error

    with warnings.catch_warnings(action="always", category=ModelWarning):
        shown = []
        warnings.showwarning = lambda message, *_: shown.append(str(message))
        with pytest.raises(type(error)):
            work()
    body = render(capsys.readouterr().out)
    assert texts(body, "h3") + texts(body, "p") == ["❌ diff: could not finish", reason]
    assert texts(body, "ul/li") == shown == ["it is old"]
