"""`jaxlogreg predict`."""

import argparse
import csv
import io
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

import jaxlogreg as jlr
from jaxlogreg.backends.arrays import Mask, Vector
from jaxlogreg.cli.batches import format_missing_counts, get_batch_size, get_complete_mask
from jaxlogreg.cli.messages import print_message
from jaxlogreg.cli.readers.base import FileTable, ReadType
from jaxlogreg.cli.readers.levels import NUMBER, parse_level
from jaxlogreg.cli.readers.libsvm import read_libsvm
from jaxlogreg.imports import import_optional
from jaxlogreg.inputs.columns import Level, format_level
from jaxlogreg.inputs.containers import Container
from jaxlogreg.inputs.encoding import Encoding
from jaxlogreg.inputs.frames import Columns
from jaxlogreg.loading import load_fit

if TYPE_CHECKING:
    from scipy.sparse import csr_array


class _Batch(NamedTuple):
    """The complete rows of a batch, and their mask among its rows."""

    X: "Columns | csr_array"
    offset: Container
    is_complete: Mask
    groups: Container = None


def run_command(
    args: argparse.Namespace, wait_for_table: Callable[[], FileTable] | None = None
) -> int:
    file_format, content = args.document
    fit = load_fit(file_format, content, args.model)
    if args.unseen:
        fit = replace(fit, schema=fit.schema._replace(unseen=args.unseen))
    offset = args.offset or dict(fit.schema.named).get("offset")
    if offset is None and (fit.schema.needs_offset or fit.training.row_stats.n_offsets):
        raise ValueError(
            f"{args.model} was fitted with an offset, so it needs one for these rows too. Pass "
            "--offset with a column, or --offset 0 for none."
        )
    if fit.family.has_groups and "groups" not in dict(fit.schema.named):
        raise ValueError(f"{args.model} names no column of groups; predict from Python")
    if wait_for_table is None:
        batches = _read_libsvm_batches(args, fit, offset)
    else:
        batches = _read_table_batches(args, fit, offset, wait_for_table)
    # Buffered, so that an error in a late row leaves no partial output.
    with tempfile.TemporaryFile("w+", encoding="utf-8", newline="") as output:
        header = "prediction", *(f"p_{label}" for label in fit.classes.tolist())
        print(_format_csv_row(*header), file=output)
        for batch in batches:
            output.write(_format_predictions(fit, batch))
        output.seek(0)
        shutil.copyfileobj(output, sys.stdout)
    return 0


def _read_libsvm_batches(
    args: argparse.Namespace, fit: jlr.Fit, offset: str | None
) -> Iterator[_Batch]:
    if fit.schema.encoding is not None or offset not in (None, "0"):
        raise ValueError(f"{args.model} needs columns by name, and a LIBSVM file has no names")
    X = read_libsvm(args.file, args.zero_based or fit.schema.zero_based)[0]
    column_count = fit.schema.n_columns
    if ignored_count := np.count_nonzero(X.indices >= column_count):
        print_message(
            f"ignored {ignored_count:,} values whose index exceeds the model's "
            f"{column_count:,} columns"
        )
    X.resize((X.shape[0], column_count))  # type: ignore[arg-type]
    batch_size = get_batch_size(len(fit.classes))
    for rows in (X[start : start + batch_size] for start in range(0, X.shape[0], batch_size)):
        yield _Batch(rows, None if offset is None else 0, np.ones(rows.shape[0], bool))


def _read_table_batches(
    args: argparse.Namespace,
    fit: jlr.Fit,
    offset: str | None,
    wait_for_table: Callable[[], FileTable],
) -> Iterator[_Batch]:
    encoding = fit.schema.encoding
    names = fit.column_names[1:] if encoding is None else encoding.columns
    if not names:
        raise ValueError(f"{args.model} has no columns; predict from Python")
    if encoding is None and args.no_header:
        names = [str(number) for number in range(1, 1 + len(names))]
    table, read_types = wait_for_table(), _get_read_types(encoding, names)
    indices = {name: table.find_column(name) for name in names}
    if offset_name := _find_offset_column(args, table, offset):
        indices[offset_name], read_types[offset_name] = table.find_column(offset_name), "numeric"
    if groups_name := dict(fit.schema.named).get("groups"):
        indices[groups_name] = table.find_column(groups_name)
        read_types.setdefault(groups_name, "category")
    reader, missing_counts = table.select_columns(indices, read_types), Counter[str]()
    batch_size = get_batch_size(len(names) + len(fit.classes))
    # A group's rows may be anywhere in the file.
    batches = (
        [reader.read_all(indices)] if groups_name else reader.read_batches(indices, batch_size)
    )
    for batch in batches:
        is_complete = get_complete_mask(batch, missing_counts)
        # After a missing value, the remaining batches are read only to count the others.
        if args.keep_missing or not missing_counts.total():
            columns = Columns(batch).take(np.flatnonzero(is_complete))
            constant_offset = None if offset is None else 0
            yield _Batch(
                Columns({name: columns[name] for name in names}),
                columns[offset_name] if offset_name else constant_offset,
                is_complete,
                columns[groups_name] if groups_name else None,
            )
    if missing_counts.total() and not args.keep_missing:
        raise ValueError(
            f"there are missing values in {format_missing_counts(missing_counts)}. Pass "
            "--keep-missing to give those rows empty fields."
        )


def _find_offset_column(args: argparse.Namespace, table: FileTable, name: str | None) -> str | None:
    if name == "0" and name not in table.names:
        return None
    if name is not None and args.offset is None and name not in table.names:
        raise ValueError(
            f"{args.model} was fitted with the offset {name}, which {args.file} lacks. Pass "
            "--offset with another column, or --offset 0 for none."
        )
    return name


def _get_read_types(encoding: Encoding | None, names: list[str]) -> dict[str, ReadType]:
    """Return the types that the model's columns had in training."""
    if encoding is None:
        return dict.fromkeys(names, "numeric")
    read_types: dict[str, ReadType] = {
        name: "text" if column_type == "text" else "numeric"
        for name, column_type in encoding.column_types.items()
    }
    for index, (name, levels, *_) in enumerate(encoding.variables):
        if list(encoding.get_input_columns(index)) != [name]:
            continue
        # Model formats 1 and 2 have no column types, so the levels imply them.
        if levels is None:
            read_types.setdefault(name, "numeric")
        elif not all(map(_is_formatted_value, levels)):
            read_types.setdefault(name, "text")
        if levels and read_types.get(name) == "text" and all(map(NUMBER.fullmatch, levels)):
            read_types[name] = "code"
    return read_types


def _is_formatted_value(level: str) -> bool:
    """Return whether `level` is the text of a number or a boolean, as a model writes it."""
    value = parse_level(level)
    return not isinstance(value, str) and format_level(value) == level


def _format_predictions(fit: jlr.Fit, batch: _Batch) -> str:
    """Only labels can need quoting, and the csv module would scan every number for it."""
    X, offset, is_complete, groups = batch
    empty_line = "," * len(fit.classes)
    lines = np.full(len(is_complete), empty_line, object)
    if is_complete.any():
        probabilities = fit.predict_proba(X, offset=offset, groups=groups)
        labels = _format_labels(fit, fit.predict(X, offset=offset, groups=groups))
        numbers = _format_numbers(probabilities.T)
        complete_lines = np.array(list(map(",".join, zip(labels, *numbers, strict=True))), object)
        # With --unseen nan, a row with a new level has no prediction.
        complete_lines[np.isnan(probabilities[:, 0])] = empty_line
        lines[is_complete] = complete_lines
    return "\n".join([*lines, ""])


def _format_numbers(matrix: Vector) -> list[list[str]]:
    """Return the `repr` of each entry, which DuckDB computes three times as fast as Python."""
    with import_optional("duckdb", "tables", "jaxlogreg predict").connect() as connection:
        connection.register("numbers", {"number": matrix.ravel()})
        query = "SELECT coalesce(number::VARCHAR, '') FROM numbers"
        (texts,) = connection.execute(query).fetchnumpy().values()
    return list(texts.reshape(matrix.shape).tolist())


def _format_csv_row(*fields: object) -> str:
    csv.writer(line := io.StringIO()).writerow(fields)
    return line.getvalue().removesuffix("\r\n")


def _escape_formula(label: Level) -> Level:
    """A leading apostrophe stops a spreadsheet from evaluating a label as a formula."""
    is_formula = isinstance(label, str) and label.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{label}" if is_formula else label


def _format_labels(fit: jlr.Fit, predictions: NDArray[np.generic]) -> list[str]:
    """Return each row's CSV field. A multilabel fit's labels are joined by semicolons."""
    if fit.schema.is_multilabel:
        texts = (";".join(map(str, fit.classes[row])) for row in predictions.astype(bool))
        return [_format_csv_row(_escape_formula(text)) if text else "" for text in texts]
    fields = {label: _format_csv_row(_escape_formula(label)) for label in fit.classes.tolist()}
    return [fields.get(label, "") for label in predictions.tolist()]
