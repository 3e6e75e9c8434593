"""The main table as lines for a terminal, at the end of `run` and `matrix`."""

from collections.abc import Iterator, Sequence

from ampsuite.common.gpus import PRECISIONS
from ampsuite.results.formatting import one_line, rate
from ampsuite.results.history.timeline import Timeline
from ampsuite.results.table.model import Cell, Table

_WIDTH = 120
_FAILS = {"reproduced": "fails, fix works", "silent": "silent, fix works"}
_Lines = list[list[str]]  # of a heading and the rows below it; the first entry names the row


def table_lines(table: Table, columns: Sequence[Timeline]) -> list[str]:
    """One column has its precisions side by side. Several have a line for each precision."""
    if not table.cases or not columns:
        return []
    cells = {
        (case, precision): [table.cell(case, precision, column) for column in columns]
        for case in table.cases
        for precision in PRECISIONS
    }
    if len(columns) == 1:
        lines = [["", *PRECISIONS]]
        for case in table.cases:
            lines.append([one_line(case, 40), *(_text(cells[case, p][0]) for p in PRECISIONS)])
    else:
        one_release = len({column.label for column in columns}) == 1
        lines = [["", *(one_line(c.hardware if one_release else c.label, 40) for c in columns)]]
        for (case, precision), row in cells.items():
            lines.append([f"{one_line(case, 40)} {precision}", *map(_text, row)])
    return [*_aligned(lines), *_legend([cell for row in cells.values() for cell in row])]


def _text(cell: Cell) -> str:
    status = cell.status
    words = status.short.upper() if status.unexpected else _FAILS.get(status.id, status.short)
    if cell.emulated and not cell.column.is_profile:
        words += "*"
    speed = f"\t{rate(cell.speed.rate)}/s" if cell.speed else ""
    step = cell.slower.interval if cell.slower else None
    return words + (f", {step.ratio:.2f}x SLOWER" if step else "") + speed


def _aligned(lines: _Lines) -> Iterator[str]:
    """Columns that do not fit go below the others, with the rows' names again."""
    names, *columns = (_padded(column) for column in zip(*lines, strict=True))
    while columns:
        block = [names, columns.pop(0)]
        while columns and sum(len(each[0]) + 3 for each in (*block, columns[0])) <= _WIDTH:
            block.append(columns.pop(0))
        yield from ("   ".join(line).rstrip() for line in zip(*block, strict=True))
        yield ""


def _padded(texts: Sequence[str]) -> list[str]:
    """What follows a tab goes to the right edge."""
    parts = [text.partition("\t") for text in texts]
    width = max(len(left) + len(right) + 2 * bool(right) for left, _, right in parts)
    return [left + right.rjust(width - len(left)) for left, _, right in parts]


def _legend(cells: Sequence[Cell]) -> Iterator[str]:
    shown = {cell.status.id for cell in cells}
    if shown & _FAILS.keys():
        silent = " Silent: it fails, and nothing raises." * ("silent" in shown)
        yield f"fix works: a known failure shows as expected, and its fix trains.{silent}"
    if any(cell.emulated and not cell.column.is_profile for cell in cells):
        yield "*: emulated, and so not evidence about hardware."
    for reason in dict.fromkeys(cell.reason for cell in cells if cell.status.id == "unsupported"):
        yield f"skipped: {one_line(reason)}."
    timed = [(cell.column.environment, cell.speed) for cell in cells if cell.speed]
    if any(environment.device == "cpu" for environment, _ in timed):
        yield "/s: samples a second, of small models on a CPU, which says nothing of a GPU."
    elif timed:
        tf32 = any(speed.reading.figure.switches.get("tf32_convolution") for _, speed in timed)
        yield "/s: samples a second." + " In fp32, convolutions may use TF32." * tf32
    if len({environment.torch for environment, _ in timed}) > 1:
        paired = all(speed.paired_rate for _, speed in timed)
        yield "Releases were timed in pairs." if paired else "Not all were timed in pairs."
    if any(cell.slower for cell in cells):
        yield "SLOWER: than the release before, confirmed by paired timing."
