import html
import re

from ampsuite.results.records.schema import Curve
from ampsuite.results.site import plots
from ampsuite.results.site.addresses import slug
from ampsuite.results.site.markup import diff_lines, highlight


def heights(plot):
    return [int(y) for y in re.findall(r"\d+", plot.line.replace("h.1", " "))[1::2]]


def test_broken_and_fixed_share_an_axis_and_a_gap_is_not_drawn_over():
    curves = {"fixed": Curve([2, 1, 0]), "broken": Curve([4, None, 4], skipped=[1, 99])}
    ((title, (broken, fixed)),) = plots.plot_rows(curves)
    assert title == "Loss"
    assert heights(broken) == [plots.TOP] * 2
    assert (heights(fixed)[0], heights(fixed)[2]) == ((plots.TOP + plots.BOTTOM) / 2, plots.BOTTOM)
    assert broken.line.count("M") == 2
    assert broken.summary == "3 steps, 1 skipped, 1 not finite"
    assert (broken.skipped.count("M"), fixed.skipped) == (1, "")


def test_extreme_values_stay_inside_the_plot():
    for _, (plot,) in plots.plot_rows({"broken": Curve([-1.7e308, 1.7e308], [65536, 5e-324, 0])}):
        assert {*heights(plot)} == {plots.TOP, plots.BOTTOM}


def test_the_diff_keeps_every_line_and_marks_the_changed_ones():
    shown = diff_lines('a\n\n"""x\ny"""\nb < 1\n', 'a\n\n"""x\ny"""\nc\n')
    lines = re.findall(r"<(span|del|ins)>(.*)\n", re.sub(r"</?i\b[^>]*>", "", shown))
    assert lines == [
        *(("span", text) for text in ("a", "", '"""x', 'y"""')),
        ("del", "b &lt; 1"),
        ("ins", "c"),
    ]


def test_highlighting_changes_no_character():
    source = 'def f(x=\'<\\\'\'):  # it\'s &\n    return """a\n#b""" if x < 1e-3 else "open\n'
    marked = str(highlight(source))
    assert html.unescape(re.sub(r"</?i\b[^>]*>", "", marked)) == source
    assert "".join(re.findall(r'class="(.)"', marked)) == "kfsckssknnks"


def test_a_long_diff_shows_only_the_lines_around_each_change():
    old = "".join(f"line{n}\n" for n in range(30))
    shown = diff_lines(old, old.replace("line5\n", "").replace("line20", "x"), whole=False)
    assert [int(n) for n in re.findall(r"line(\d+)", shown)] == [*range(3, 8), *range(18, 23)]


def test_ids_get_distinct_harmless_names_even_where_case_is_ignored():
    ids = ["a-b", "A-B", "a b", "a/b", "../a-b", "", "..", "nul", "名前", "x" * 300, "x" * 301]
    names = [slug(each) for each in ids]
    assert names[0] == "a-b"
    assert len({name.lower() for name in names}) == len(ids)
    assert all(re.fullmatch(r"[a-z0-9][a-z0-9-]{0,79}", name) and name != "nul" for name in names)
