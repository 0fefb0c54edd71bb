"""Reading the held-out rows that `tune` and `compare` take as `validation`."""

from jaxlogreg.data.memory import Table
from jaxlogreg.inputs.containers import Container
from jaxlogreg.inputs.frames import is_frame
from jaxlogreg.inputs.matching import read_matched_table
from jaxlogreg.inputs.reading import read_known_table
from jaxlogreg.inputs.schema import Schema


def read_validation(
    validation: Container, training: Table, schema: Schema, is_penalised: bool = True
) -> Table:
    """If the fits are penalised, a level that only these rows have has coefficient 0."""
    parts = [validation, None] if is_frame(validation) else list(validation)
    if not 2 <= len(parts) <= 4 or (parts[1] is None and schema.response is None):
        raise ValueError("validation must be (X, y), and may add weights and an offset")
    has_offset = len(parts) == 4 and parts[3] is not None
    if has_offset != bool(training.row_stats.n_offsets) and "offset" not in dict(schema.named):
        raise ValueError("validation must have an offset, as its fourth item, exactly if X has one")
    try:
        schema = schema.allow_unseen() if is_penalised else schema
        if training.stored_block.groups is None:
            table = read_known_table(schema, *parts)
        elif (name := dict(schema.named).get("groups")) is None:
            raise ValueError("its groups are unknown; pass groups= as the name of a column")
        else:
            table = read_matched_table(schema, name, *parts)
        table.require_finite()
        table.require_weight()
    except ValueError as error:
        raise ValueError(f"In validation: {error}") from None
    return table
