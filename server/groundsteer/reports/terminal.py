"""Prints text and tables without interpreting Rich markup or terminal control characters."""

import re

from rich.console import Console
from rich.table import Table
from rich.text import Text


def _sanitize_text(text: str) -> Text:
    return Text(re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", "?", text))


def print_text(text: str) -> None:
    """Print `text`, with each control character except newline replaced by "?"."""
    Console().print(_sanitize_text(text), soft_wrap=True)


def print_tables(tables: dict[str, list[list[str]]]) -> None:
    """Print each table under its title. The first row is the header."""
    console = Console()
    if not console.is_terminal:
        console.width = 200
    for title, (header, *rows) in tables.items():
        table = Table(title=_sanitize_text(title))
        for column_name in header:
            table.add_column(_sanitize_text(column_name))
        for row in rows:
            table.add_row(*map(_sanitize_text, row))
        console.print(table)
