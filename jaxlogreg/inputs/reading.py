"""From whatever a user passes as X and y to a source of checked rows, and their schema."""

__lazy_modules__ = ["jaxlogreg.inputs.matching", "jaxlogreg.data.streamed"]

import functools

from jaxlogreg.data.base import Source
from jaxlogreg.data.distributed import DistributedSource, all_gather, run_collectively
from jaxlogreg.data.memory import Table
from jaxlogreg.data.streamed import StreamedSource
from jaxlogreg.inputs.class_weights import ClassWeight, apply_class_factors, compute_class_factors
from jaxlogreg.inputs.containers import Container
from jaxlogreg.inputs.expressions import BatchCallback, learn_states
from jaxlogreg.inputs.label_matrix import (
    get_matrix_family,
)
from jaxlogreg.inputs.matching import match_rows
from jaxlogreg.inputs.resident_inputs import read_resident_inputs
from jaxlogreg.inputs.schema import Schema
from jaxlogreg.inputs.schema_builder import Data as Data
from jaxlogreg.inputs.schema_builder import SchemaBuilder
from jaxlogreg.inputs.schema_inference import PartialSchema
from jaxlogreg.inputs.streams import Batch, Reader, Stream, is_large_map, is_streamed, open_reader
from jaxlogreg.inputs.training_checks import require_every_class
from jaxlogreg.inputs.validation import as_flag, require_untraced


def read_table(data: Data, caller: str = "fit") -> tuple[Table, Schema]:
    """Read training rows that must all be in memory."""
    batch = (builder := SchemaBuilder(data)).batch
    require_untraced(caller, *batch)
    if isinstance(batch.X, Stream):
        raise TypeError(f"{caller} needs X in memory or in a numpy.memmap, not a Stream")
    if builder.matrix_family == "multilabel" and caller in ("bootstrap", "compare"):
        raise ValueError(f'{caller} takes one column of y at a time, not family="multilabel"')
    table, schema = builder.read_device_table() or builder.read_host_table()
    require_every_class(table, schema)
    if data.groups is not None:
        return match_rows(table, data.groups, batch.X, batch.y), schema
    if data.class_weight is None:
        return table, schema
    schema = _add_class_factors(schema, table, data.class_weight)
    # The factors of a multilabel y differ by label, so each label's fit applies its own.
    return apply_class_factors(
        table, None if schema.is_multilabel else schema.class_factors
    ), schema


def _add_class_factors(schema: Schema, source: Source, class_weight: ClassWeight) -> Schema:
    factors = compute_class_factors(class_weight, source, schema.labels, schema.is_multilabel)
    return schema._replace(class_factors=factors)


def read_source(data: Data, distributed: bool = False) -> tuple[Source, Schema]:
    """Read training rows from memory, a stream, a memory-mapped file or several processes."""
    if not (as_flag("distributed", distributed) or is_streamed(data.frame)):
        return read_table(data)
    batch = (builder := SchemaBuilder(data)).batch
    if builder.matrix_family and distributed:
        raise ValueError("a matrix y needs all the rows in one process, not distributed=True")
    if data.groups is not None and (distributed or isinstance(data.frame, Stream)):
        raise ValueError(
            'family="conditional" needs all the rows in one process\'s memory, so it takes no '
            "Stream or distributed=True"
        )
    if builder.matrix_family or data.groups is not None:
        return read_table(data)
    if not distributed:
        reader = open_reader(batch)
        if isinstance(data.X, str) and reader is not None:
            _learn_formula(builder, reader)
        partial = _infer_from_batches(builder, reader, batch)
        schema = builder.complete_schema(partial)
    elif isinstance(data.X, str) or builder.drops_missing:
        raise ValueError(
            'a formula and missing="drop" need all the rows in one process; for distributed=True, '
            "compute the columns and drop the rows yourself"
        )
    else:
        choice = f"(positive, baseline) = {(data.positive, data.baseline)!r}"
        reader = run_collectively(lambda: open_reader(batch), lambda _: choice)
        partial = run_collectively(lambda: _infer_from_batches(builder, reader, batch))
        merged = functools.reduce(PartialSchema.merge, all_gather(lambda: partial))
        schema = builder.complete_schema(merged)

    def open_source(schema: Schema) -> Source:
        open_local = functools.partial(_open_source, schema, reader, batch, partial)
        return DistributedSource(run_collectively(open_local)) if distributed else open_local()

    require_every_class(source := open_source(schema), schema)
    if data.class_weight is None:
        return source, schema
    schema = _add_class_factors(schema, source, data.class_weight)
    return open_source(schema), schema


def _learn_formula(builder: SchemaBuilder, reader: Reader) -> None:
    formula = builder.parse_formula(next(reader.map_batches(Batch)))
    builder.learn_response(formula, reader.visit_batches)

    def update_all(update: BatchCallback) -> None:
        reader.visit_batches(
            lambda batch: builder.update_states(update, *builder.gather_batch(batch))
        )

    learn_states(formula.expressions, update_all)


def _infer_from_batches(
    builder: SchemaBuilder, reader: Reader | None, batch: Batch
) -> PartialSchema:
    if reader is None:
        return builder.infer_partial_schema(batch)
    merged: list[PartialSchema] = []

    def merge_batch(batch: Batch) -> None:
        # Merged here, so that the reader adds the batch's index to any error.
        partial = builder.infer_partial_schema(batch)
        merged[:] = [merged[0].merge(partial) if merged else partial]

    reader.visit_batches(merge_batch)
    return merged[0]


def _open_source(
    schema: Schema, reader: Reader | None, batch: Batch, partial: PartialSchema | None
) -> Source:
    if reader is None:
        return apply_class_factors(read_known_table(schema, *batch), schema.class_factors)
    totals = partial and partial.estimate_totals(schema.labels)
    if totals and schema.class_factors is not None:
        class_weights = totals[1] * schema.class_factors
        totals = totals[0]._replace(total_weight=class_weights.sum()), class_weights

    def read_batch(*arguments: Container) -> Table:
        return apply_class_factors(schema.read_batch(*arguments), schema.class_factors)

    return StreamedSource(reader, read_batch, len(schema.labels.classes), totals)


def read_known_table(
    schema: Schema, X: Container, y: Container, weights: Container = None, offset: Container = None
) -> Table:
    """Return `schema.read_table`, with the labels left on the device if they are there."""
    resident = not schema.is_multilabel and read_resident_inputs(
        *(X, y, weights, offset),
        allows_fractions=not schema.is_ordinal,
        is_y_matrix=schema.matrix_family is not None and getattr(y, "ndim", 1) == 2,
        drops_missing=schema.drops_missing,
    )
    if resident and resident.matches_classes(schema.labels):
        return schema.build_resident_table(resident)
    return schema.read_table(X, y, weights, offset)


def read_known(
    schema: Schema,
    X: Container,
    y: Container,
    weights: Container,
    offset: Container,
    distributed: bool = False,
) -> Source:
    """Read labelled rows for a model that is already fitted. `class_weight` does not apply."""
    batch, schema = Batch(X, y, weights, offset), schema._replace(class_factors=None)
    is_matrix = is_large_map(X) and get_matrix_family(schema.matrix_family, y, X)

    def open_local() -> Source:
        return _open_source(schema, None if is_matrix else open_reader(batch), batch, None)

    if as_flag("distributed", distributed):
        return DistributedSource(run_collectively(open_local))
    return open_local()
