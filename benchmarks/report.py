"""Rows of figures, and the tables that show them."""

from collections.abc import Callable
from typing import Any

from rich.table import Table

Row = dict[str, Any]
Measurement = Callable[[], Row | list[Row]]


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.1e}" if 0 < value < 0.01 else f"{value:.2f}" if value < 3 else f"{value:.1f}"
    return "" if value is None else str(value)


def table_of(title: str, rows: list[Row]) -> Table:
    columns = list(dict.fromkeys(column for row in rows for column in row))
    table = Table(title=title, title_justify="left", box=None, pad_edge=False)
    for index, column in enumerate(columns):
        table.add_column(column, justify="right" if index else "left")
    for row in rows:
        table.add_row(*(_cell(row.get(column)) for column in columns))
    return table
