"""The steps from the arguments of a fit to the schema of its training rows."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxlogreg.backends.arrays import Vector
from jaxlogreg.data.memory import Table
from jaxlogreg.inputs.class_weights import ClassWeight
from jaxlogreg.inputs.containers import Container
from jaxlogreg.inputs.encoding_inference import PartialEncoding, infer_partial_encoding
from jaxlogreg.inputs.expressions import BatchCallback, learn_states
from jaxlogreg.inputs.formulas import Formula, parse_formula
from jaxlogreg.inputs.frames import Columns, as_columns, is_frame
from jaxlogreg.inputs.gathering import Inputs, gather_inputs, get_named_columns, require_rows
from jaxlogreg.inputs.label_matrix import (
    MatrixFamily,
    get_matrix_family,
    lists_column_names,
    make_matrix_labels,
)
from jaxlogreg.inputs.labels import Labels, read_labels, require_ordered
from jaxlogreg.inputs.resident_inputs import read_resident_inputs
from jaxlogreg.inputs.schema import Schema
from jaxlogreg.inputs.schema_inference import PartialSchema, infer_partial_schema
from jaxlogreg.inputs.streams import Batch
from jaxlogreg.inputs.training_checks import require_family_options
from jaxlogreg.inputs.validation import as_choice, as_flag


class Data(NamedTuple):
    """The arguments that determine how rows are read. X may be a formula, with the table as y."""

    X: Container
    y: Container = None
    weights: Container = None
    offset: Container = None
    positive: object = None
    baseline: object = None
    missing: str = "error"
    # Columns of a table that serve another purpose, such as clusters, and so are not features.
    reserved: tuple[object, ...] = ()
    unseen: str = "error"
    # Model options that also affect the encoding: the coding of the first categorical column, and
    # whether the means and knots of a formula's transforms are weighted.
    intercept: bool = True
    weights_are: str | None = None
    family: object = None
    class_weight: ClassWeight | None = None
    groups: Container = None

    def has_family(self, name: str) -> bool:
        return getattr(self.family, "name", self.family) == name

    @property
    def frame(self) -> Container:
        return self.y if isinstance(self.X, str) else self.X

    @property
    def batch(self) -> Batch:
        """X, y, weights and offset, with a formula's table as X."""
        if isinstance(self.X, str):
            return Batch(self.y, None, self.weights, self.offset)
        return Batch(self.X, self.y, self.weights, self.offset)


# Calls a function on each batch of the training rows.
type _RunPass = Callable[[Callable[[Batch], object]], object]


class SchemaBuilder:
    """The steps from training rows to a schema that rows in memory and streams have in common."""

    def __init__(self, data: Data) -> None:
        self._data, self.batch = data, data.batch
        self.drops_missing = as_choice("missing", data.missing, ("error", "drop")) == "drop"
        self._unseen = as_choice("unseen", data.unseen, ("error", "baseline", "nan"))
        self.formula: Formula | None = None
        self.matrix_family: MatrixFamily | None = None
        self._is_ordinal = False
        if data.family is not None or data.groups is not None:
            self._read_family(data)

    def _read_family(self, data: Data) -> None:
        require_family_options(
            data.family, data.groups, data.positive, data.baseline, data.class_weight
        )
        self._is_ordinal = data.has_family("ordinal")
        self.matrix_family = get_matrix_family(data.family, self.batch.y, self.batch.X)
        if self.matrix_family and self.batch.y is None:
            raise TypeError(
                'family="multilabel" needs y in memory, as a matrix or a list of column names, '
                "and so takes no formula or Stream"
            )

    def _get_reserved_names(self, batch: Batch) -> set[str]:
        label_names = batch.y if self.matrix_family and lists_column_names(batch.y, batch.X) else ()
        arguments = *batch[1:], *self._data.reserved, self._data.groups, *label_names
        return {name for name in arguments if isinstance(name, str)}

    def parse_formula(self, batch: Batch) -> Formula:
        if not is_frame(batch.X):
            raise TypeError(f"a formula needs a data frame beside it, not {type(batch.X).__name__}")
        self.formula = parse_formula(
            self._data.X, as_columns(batch.X), self._get_reserved_names(batch)
        )
        return self.formula

    def learn_response(self, formula: Formula, run_pass: _RunPass) -> None:
        """Learn the states of the response's transforms, without which no row can be gathered."""
        names = [*formula.columns, *formula.response.columns]

        def update_all(update: BatchCallback) -> None:
            run_pass(
                lambda batch: self.update_states(
                    update,
                    gather_inputs(*batch, names, self.drops_missing, self._data.groups),
                    names,
                )
            )

        learn_states([formula.response], update_all)

    def update_states(self, update: BatchCallback, inputs: Inputs, names: list[str]) -> None:
        if inputs.n_rows and isinstance(inputs.X, Columns):
            inputs.X.require_complete(names)
            update(inputs.X, self._get_counts(inputs))

    def _get_counts(self, inputs: Inputs) -> Vector | None:
        return inputs.weights if self._data.weights_are == "counts" else None

    def gather_batch(self, batch: Batch) -> tuple[Inputs, list[str]]:
        """Return a batch's inputs, and the names of a table's feature columns."""
        X, y, weights, offset = batch
        features = []
        if self.formula is not None:
            if y is not None:
                raise TypeError("the formula gives y, so a batch must have None for y")
            y, features = self.formula.response, self.formula.columns
        elif y is None:
            raise TypeError("y must be an array, not None")
        elif is_frame(X):
            reserved_names = self._get_reserved_names(batch)
            features = [name for name in as_columns(X).names if name not in reserved_names]
        is_matrix = self.matrix_family is not None
        inputs = gather_inputs(
            X, y, weights, offset, features, self.drops_missing, self._data.groups, is_matrix
        )
        return inputs, features

    def infer_features(self, inputs: Inputs, features: list[str]) -> PartialEncoding | int:
        if self._is_ordinal and inputs.label_count:
            require_ordered(inputs.y, inputs.label_count)
        if not isinstance(inputs.X, Columns):
            return int(inputs.X.shape[1])
        if not inputs.n_rows:
            # A batch whose rows were all dropped may not even show which columns are text.
            return 0
        if self.formula is not None and inputs.y is not None and inputs.label_count:
            rows = inputs.labelled_rows
            labelled = inputs.X if rows is None else inputs.X.take(rows)
            self.formula.response.require_meaningful(labelled, inputs.y)
        return infer_partial_encoding(inputs.X, features, self.formula)

    def infer_partial_schema(self, batch: Batch) -> PartialSchema:
        inputs, features = self.gather_batch(batch)
        named = get_named_columns(*batch[1:])
        return infer_partial_schema(inputs, self.infer_features(inputs, features), named)

    def make_schema(
        self,
        labels: Labels,
        features: PartialEncoding | int,
        row_count: int,
        named: tuple[tuple[str, str], ...],
        has_offset: bool,
    ) -> Schema:
        encoding = None
        if isinstance(features, PartialEncoding):
            encoding = features.make_encoding(
                self.formula, as_flag("intercept", self._data.intercept)
            )
            features.require_categories(encoding, row_count)
            features = encoding.n_columns
        if isinstance(self._data.groups, str):
            named += (("groups", self._data.groups),)
        return Schema(
            labels,
            features,
            encoding,
            named,
            self.drops_missing,
            has_offset,
            unseen=self._unseen,
            matrix_family=self.matrix_family,
            is_ordinal=self._is_ordinal,
        )

    def _make_matrix_labels(self, family: MatrixFamily, y: Container) -> Labels:
        data, batch = self._data, self.batch
        return make_matrix_labels(
            family, batch.y, batch.X, y.shape[1], data.positive, data.baseline
        )

    def read_device_table(self) -> tuple[Table, Schema] | None:
        """Return None unless X and y are on an accelerator, and can stay there."""
        data, batch, family = self._data, self.batch, self.matrix_family
        # Groups are laid out on the host, and so are the batches of a multilabel fit.
        if type(batch.X) is np.ndarray or data.groups is not None or family == "multilabel":
            return None
        resident = read_resident_inputs(
            *batch,
            allows_fractions=not self._is_ordinal,
            is_y_matrix=family is not None,
            drops_missing=self.drops_missing,
        )
        if resident is None:
            return None
        if family is None:
            labels = resident.make_labels(data.positive, data.baseline)
        else:
            labels = self._make_matrix_labels(family, resident.y)
        row_count, column_count = resident.X.shape
        schema = self.make_schema(labels, column_count, row_count, (), batch.offset is not None)
        return schema.build_resident_table(resident), schema

    def read_host_table(self) -> tuple[Table, Schema]:
        data, batch = self._data, self.batch
        if isinstance(data.X, str):
            self.learn_response(self.parse_formula(batch), lambda visit: visit(batch))
        inputs, feature_names = self.gather_batch(batch)
        require_rows(inputs.n_rows, inputs.dropped is not None)
        if self.formula is not None:
            learn_states(
                self.formula.expressions,
                lambda update: self.update_states(update, inputs, feature_names),
            )
        features = self.infer_features(inputs, feature_names)
        if self.matrix_family is None:
            target, labels = read_labels(inputs.y, inputs.label_count, data.positive, data.baseline)
        else:
            target, labels = None, self._make_matrix_labels(self.matrix_family, inputs.y)
        named = get_named_columns(batch.y, batch.weights, batch.offset)
        schema = self.make_schema(labels, features, inputs.n_rows, named, batch.offset is not None)
        return schema.build_table(inputs, target), schema

    def complete_schema(self, partial: PartialSchema) -> Schema:
        require_rows(partial.n_rows, self.drops_missing)
        labels = partial.labels.make_labels(
            partial.n_rows, self._data.positive, self._data.baseline
        )
        return self.make_schema(
            labels, partial.features, partial.n_rows, partial.named, partial.has_offset
        )
