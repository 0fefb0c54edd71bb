"""What a model records of its training columns and labels, by which it reads further rows."""

from typing import NamedTuple

import numpy as np

from jaxlogreg.backends.arrays import Vector
from jaxlogreg.data.base import Block
from jaxlogreg.data.memory import Table
from jaxlogreg.inputs.containers import Container
from jaxlogreg.inputs.encoding import Encoding, UnseenRule
from jaxlogreg.inputs.encoding_inference import infer_encoding
from jaxlogreg.inputs.expressions import Expression
from jaxlogreg.inputs.frames import Columns, as_columns, is_frame
from jaxlogreg.inputs.gathering import Inputs, drop_rows, gather_inputs, require_rows
from jaxlogreg.inputs.label_matrix import MatrixFamily, encode_label_matrix, get_matrix_family
from jaxlogreg.inputs.labels import Labels, Target
from jaxlogreg.inputs.resident_inputs import ResidentInputs
from jaxlogreg.matrices.base import HostDesign
from jaxlogreg.matrices.dense import Dense

INTERCEPT = "(Intercept)"


class Schema(NamedTuple):
    labels: Labels
    n_columns: int
    # None unless X was a table.
    encoding: Encoding | None = None
    # (role, column name) for each of y, weights, offset and groups that was given by name.
    named: tuple[tuple[str, str], ...] = ()
    drops_missing: bool = False
    needs_offset: bool = False
    # Whether the columns came from a LIBSVM file whose indices start at 0.
    zero_based: bool = False
    # For a level that no training row had: "error", "baseline" (coefficient 0) or "nan".
    unseen: str = "error"
    # The variables whose declared levels have coefficient 0 if no training row had them.
    penalised_variables: frozenset[int] = frozenset()
    # The family by which y was read as a matrix, if it was one.
    matrix_family: MatrixFamily | None = None
    # From `class_weight`: a factor on the weight of a training row, for each value of its target.
    class_factors: Vector | None = None
    # Whether the classes are ordered, so that one offset serves all the logits.
    is_ordinal: bool = False

    @property
    def names(self) -> list[str]:
        """The names of the parameters, in their order."""
        numbered = (f"x{index}" for index in range(self.n_columns))
        return [INTERCEPT, *(numbered if self.encoding is None else self.encoding.names)]

    @property
    def response(self) -> Expression | str | None:
        """What gives y when a table is passed alone."""
        formula = self.encoding and self.encoding.formula
        return formula.response if formula else dict(self.named).get("y")

    @property
    def is_multilabel(self) -> bool:
        return self.matrix_family == "multilabel"

    def select_label(self, index: int) -> "Schema":
        """Return the schema of the binary model of one column of a multilabel y."""
        name, factors = self.labels.classes.tolist()[index], self.class_factors
        return self._replace(
            labels=Labels(np.array([0, 1]), 1),
            named=self.named + (("y", name),) * isinstance(name, str),
            matrix_family=None,
            class_factors=None if factors is None else factors[index],
        )

    def allow_unseen(self) -> "Schema":
        """Return a schema that gives coefficient 0 to every level that no training row had."""
        return self._replace(unseen="baseline")

    def apply_penalty(self, penalty_factors: Vector | None) -> "Schema":
        """Return the schema of a penalised fit, in which a column of zeros has coefficient 0."""
        if self.encoding is None:
            return self
        return self._replace(
            penalised_variables=self.encoding.find_penalised_variables(penalty_factors)
        )

    @property
    def _unseen_rule(self) -> UnseenRule:
        return UnseenRule(self.unseen == "baseline", self.penalised_variables)

    def get_weights_name(self, X: Container) -> str | None:
        """Return the name of the fit's weights column, if X is a table that has it."""
        name = dict(self.named).get("weights")
        return name if name is not None and is_frame(X) and name in as_columns(X) else None

    def resolve_y(self, X: Container, y: Container) -> Container:
        """Return y, or by default the response of a table."""
        if y is None and is_frame(X):
            has_named_columns = self.matrix_family and self.labels.classes.dtype.kind in "OU"
            y = self.labels.classes.tolist() if has_named_columns else self.response
        if y is None:
            raise TypeError("y must be an array, not None")
        return y

    def gather_rows(
        self,
        X: Container,
        y: Container,
        weights: Container,
        offset: Container,
        groups: Container = None,
    ) -> Inputs:
        """Gather further rows. For prediction, y and `weights` are None.

        X may be a `Dense`, which is taken as a design that is already encoded.
        """
        named, is_table, features = dict(self.named), is_frame(X), []
        if offset is None and is_table:
            offset = named.get("offset")
        if offset is None and self.needs_offset:
            raise ValueError(
                "This model was fitted with an offset, so it needs one for these rows too. "
                "Pass offset=, or offset=0 for none."
            )
        if is_table and self.encoding is not None:
            features = self.encoding.columns
        elif is_table:
            features = as_columns(X).names
        elif self.encoding is not None and not isinstance(X, Dense):
            self.encoding.require_array_input()
        if self.drops_missing and y is not None and (name := self.get_weights_name(X)):
            features = [*features, name]
        is_matrix = y is not None and get_matrix_family(self.matrix_family, y, X) is not None
        classes = self.labels.classes
        inputs = gather_inputs(
            X, y, weights, offset, features, self.drops_missing, groups, is_matrix, classes
        )
        # With unseen="nan" such a level is like a null, but a prediction never refuses it.
        drops_unseen = self.unseen == "nan" and (y is None or self.drops_missing)
        if not (drops_unseen and self.encoding and isinstance(inputs.X, Columns)):
            return inputs
        inputs.X.require_complete(self.encoding.columns)
        return drop_rows(inputs, self.encoding.find_unseen_rows(inputs.X, self._unseen_rule))

    def require_compatible(self, shape: tuple[int, ...], has_offset: bool) -> None:
        """Raise as `gather_rows` would for an array of this shape, without reading its values."""
        empty = np.empty((0, *shape[1:]))
        self.build_table(self.gather_rows(empty, None, None, 0 if has_offset else None))

    def build_design(self, X: Columns | HostDesign) -> HostDesign:
        """Return the design of `Inputs.X`."""
        if isinstance(X, Columns):
            encoding = self.encoding or infer_encoding(X, X.names)
            if self.encoding is None and any(variable.levels for variable in encoding.variables):
                raise TypeError("X has text columns, but the model was fitted on an array")
            X = encoding.build_design(X, self._unseen_rule)
        if X.shape[1] != self.n_columns:
            raise ValueError(
                f"X has {X.shape[1]} columns, but the model was fitted on {self.n_columns}"
            )
        return X

    def validate_offset(self, offset: Vector | None) -> Vector | None:
        """Return `Inputs.offset`, unless the model has more than two classes."""
        if (
            offset is not None
            and len(self.labels.classes) > 2
            and not (self.is_multilabel or self.is_ordinal)
        ):
            raise ValueError(f"offset is for two classes, and y has {len(self.labels.classes)}")
        return offset

    def build_table(self, inputs: Inputs, target: Target | None = None) -> Table:
        """Return the encoded rows. `target` is that of the labelled rows, if it is known."""
        X = self.build_design(inputs.X)
        if target is None and inputs.y is None:
            target = np.zeros(inputs.n_rows, bool)
        elif target is None and self.matrix_family and getattr(inputs.y, "ndim", 1) == 2:
            target = encode_label_matrix(self.matrix_family, np.asarray(inputs.y), self.labels)
        elif target is None:
            target = self.labels.encode(inputs.y, inputs.label_count)
        if self.is_ordinal and target.dtype == np.bool_:
            target = target.astype(np.int16)
        weights = 1.0 if inputs.weights is None else inputs.weights
        block = Block(X, inputs.expand_target(target), weights, self.validate_offset(inputs.offset))
        get_names = None if self.encoding is None else lambda: self.names[1:]
        return Table(block, len(self.labels.classes), get_names, inputs.dropped)

    def build_resident_table(self, resident: ResidentInputs) -> Table:
        self.require_compatible(resident.X.shape, resident.vectors.offset is not None)
        return resident.make_table(self.labels, self.is_ordinal)

    def read_batch(
        self,
        X: Container,
        y: Container = None,
        weights: Container = None,
        offset: Container = None,
        groups: Container = None,
    ) -> Table:
        """Read labelled rows, of which none may remain. Weights default to the fit's column."""
        weights = self.get_weights_name(X) if weights is None else weights
        return self.build_table(self.gather_rows(X, self.resolve_y(X, y), weights, offset, groups))

    def read_table(
        self,
        X: Container,
        y: Container = None,
        weights: Container = None,
        offset: Container = None,
        groups: Container = None,
    ) -> Table:
        """Read at least one labelled row. All may be of one class, or have weight 0."""
        table = self.read_batch(X, y, weights, offset, groups)
        require_rows(table.shape[0], table.dropped is not None)
        return table
