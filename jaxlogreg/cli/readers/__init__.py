"""Readers that turn a file into the typed columns of `jaxlogreg.inputs`.

Opening a text file does not import JAX, so it is parsed while JAX loads.
"""

__lazy_modules__ = ["jaxlogreg.cli.readers.text", "jaxlogreg.cli.readers.typed"]

import contextlib
from collections.abc import Callable, Iterator

from jaxlogreg.cli.readers.base import FileOptions, FileTable
from jaxlogreg.cli.readers.text import load_in_background
from jaxlogreg.cli.readers.typed import open_typed_table


@contextlib.contextmanager
def open_table(options: FileOptions, header_name: str) -> Iterator[Callable[[], FileTable]]:
    """Start reading a file, and yield a function that waits for its table.

    The header of a text or Excel file is the first row that contains `header_name`.
    """
    if options.format in ("text", "excel"):
        with load_in_background(options, header_name) as wait_for_table:
            yield wait_for_table
    else:
        yield lambda: open_typed_table(options)
