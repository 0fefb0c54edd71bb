"""The fields of a saved model, which hold data only. docs/fitting.md describes the format."""

import base64
import math
from typing import Any

import numpy as np

from jaxlogreg.api.model_file import FilePath, JsonObject, report_damage
from jaxlogreg.api.record import FitRecord, LabelResult, Training
from jaxlogreg.backends.arrays import Array
from jaxlogreg.data.base import RowStatistics
from jaxlogreg.data.fingerprint import Fingerprint
from jaxlogreg.inputs.encoding import Encoding, Term
from jaxlogreg.inputs.expressions import Expression
from jaxlogreg.inputs.formulas import Formula
from jaxlogreg.inputs.labels import Labels
from jaxlogreg.inputs.levels import Variable
from jaxlogreg.inputs.schema import Schema
from jaxlogreg.models.families.registry import make_family
from jaxlogreg.models.penalties.elastic_net import ElasticNet
from jaxlogreg.optimization.options import Model
from jaxlogreg.optimization.status import Status

# The keys that each version added, with their values for older files. A version 1 model predicts
# without an offset, whether or not it was fitted with one.
_DEFAULTS_BY_VERSION: dict[int, JsonObject] = {
    2: {
        "baseline_index": 0,
        "formula": None,
        "named": {},
        "drops_missing": False,
        "needs_offset": False,
        "zero_based": False,
        "weights_are": None,
        "standardize": False,
        "penalty_factors": None,
        "gap": None,
        "least_cost": None,
        "plan": "not recorded",
    },
    3: {
        "l1_groups": None,
        "lower_bounds": None,
        "upper_bounds": None,
        "unseen": "error",
        "column_types": {},
        "fingerprint": None,
        "family": None,
        "matrix_family": None,
        "class_factors": None,
        "label_smoothing": 0.0,
        "label_results": [],
    },
}
# The fields of `RowStatistics` whose keys in a file differ from their names.
_ROW_STATS_KEYS = {"n_positive_weight": "n_counted"}
_FORMULA_RULE = "a saved formula holds only columns, numbers, arithmetic and the listed transforms"


def serialize_record(fit: FitRecord) -> JsonObject:
    model = fit.model
    family = make_family(
        len(fit.schema.labels.classes), None, model.family.name or fit.schema.matrix_family
    )
    if model.family != family or model.penalty_type is not ElasticNet:
        option = "loss=" if model.loss else "a family or penalty of your own"
        raise ValueError(
            f"a model fitted with {option} cannot be saved, since a file holds no code"
        )
    if (code := _find_unsafe_code(fit.schema)) is not None:
        raise ValueError(
            f"This model cannot be saved, since its formula uses {code}, and {_FORMULA_RULE}. "
            "Write a constant's value in the formula, or make the variable a column of the table."
        )
    return _serialize_fit(fit)


def deserialize_record(saved: JsonObject, version: int, path: FilePath) -> FitRecord:
    with report_damage(path):
        for later_version, defaults in _DEFAULTS_BY_VERSION.items():
            saved = defaults | saved if version < later_version else saved
        fit = _deserialize_fit(saved)
        # Anyone can compute a digest, so it is this check that keeps a file from running code.
        code = _find_unsafe_code(fit.schema)
    if code is not None:
        raise ValueError(f"{path} is refused, since its formula uses {code}, and {_FORMULA_RULE}")
    return fit


def _find_unsafe_code(schema: Schema) -> str | None:
    encoding = schema.encoding
    return encoding.formula.find_unsafe_code() if encoding and encoding.formula else None


def _serialize_fit(fit: FitRecord) -> JsonObject:
    schema, model, training, labels = fit.schema, fit.model, fit.training, fit.schema.labels
    classes = labels.classes.tolist()
    if not all(isinstance(label, str | int | float) for label in classes):
        raise TypeError(f"only labels that are text, numbers or booleans can be saved: {classes}")
    encoding = schema.encoding
    return {
        "params": fit.params.tolist(),
        "classes": classes,
        "class_dtype": labels.classes.dtype.str,
        "positive_index": labels.positive_index,
        "baseline_index": labels.baseline_index,
        "columns": encoding and _serialize_variables(encoding),
        "column_types": dict(encoding.column_types) if encoding else {},
        "formula": encoding and _serialize_formula(encoding),
        "aliased_columns": list(map(int, model.aliased)),
        "named": dict(schema.named),
        "drops_missing": schema.drops_missing,
        "needs_offset": schema.needs_offset,
        "zero_based": schema.zero_based,
        "unseen": schema.unseen,
        "family": model.family.name,
        "matrix_family": schema.matrix_family,
        "class_factors": _to_json(schema.class_factors),
        "label_smoothing": model.label_smoothing,
        "label_results": [
            [str(status), _serialize_float(cost), _serialize_float(gap), *counts]
            for status, cost, gap, *counts in fit.label_results
        ],
        "l2": model.l2,
        "l1": model.l1,
        "standardize": model.standardize,
        "penalty_factors": _to_json(model.penalty_factors),
        "l1_groups": _to_json(model.l1_groups),
        "lower_bounds": _serialize_bounds(model.lower_bounds),
        "upper_bounds": _serialize_bounds(model.upper_bounds),
        "has_intercept": model.intercept,
        "firth": model.firth,
        "weights_are": model.weights_are,
        "status": str(fit.status),
        "cost": float(fit.cost),
        "least_cost": _serialize_float(training.least_cost),
        "gap": _serialize_float(fit.gap),
        "tol": training.tol,
        "n_iter": int(fit.n_iter),
        "n_passes": float(fit.n_passes),
        "plan": str(fit.plan),
        "fingerprint": _encode_fingerprint(training.fingerprint),
        "tally": {
            _ROW_STATS_KEYS.get(name, name): _to_json(value)
            for name, value in training.row_stats._asdict().items()
        },
    }


def _serialize_variables(encoding: Encoding) -> list[JsonObject]:
    """Keys that have their default are omitted, since a table may have thousands of columns."""
    full_indices = {index for term in encoding.terms for index in term.full_rank_variables}
    variables = []
    for index, variable in enumerate(encoding.variables):
        optional = {
            "is_boolean": variable.is_boolean,
            "unused_levels": variable.unused_levels,
            # A formula records these two in its own variables and terms.
            "suffixes": encoding.formula is None
            and variable.suffixes != ("",)
            and variable.suffixes,
            "whole": encoding.formula is None and index in full_indices,
        }
        required = {"name": variable.name, "levels": variable.levels}
        variables.append(required | {key: value for key, value in optional.items() if value})
    return variables


def _serialize_formula(encoding: Encoding) -> JsonObject | None:
    def serialize(expression: Expression) -> JsonObject:
        states = [_to_json(state) for state in expression.states or ()]
        return {"source": expression.source, "columns": expression.columns, "states": states}

    if (formula := encoding.formula) is None:
        return None
    pairs = zip(formula.expressions, encoding.variables, strict=True)
    return {
        "text": formula.text,
        "response": serialize(formula.response),
        "variables": [
            serialize(each) | {"suffixes": variable.suffixes} for each, variable in pairs
        ],
        "terms": [
            {"variables": term.variables, "whole": term.full_rank_variables}
            for term in encoding.terms
        ],
    }


def _encode_fingerprint(fingerprint: Fingerprint | None) -> dict[str, str] | None:
    """Each field is little-endian float64 in base64, a third of the size of decimal numbers."""
    if fingerprint is None:
        return None
    return {
        name: base64.b64encode(np.asarray(values, "<f8").tobytes()).decode()
        for name, values in fingerprint._asdict().items()
    }


def _decode_fingerprint(saved: dict[str, str] | None) -> Fingerprint | None:
    if saved is None:
        return None
    y_checksum, offset_checksum, checksums, columns, sketch = (
        np.frombuffer(base64.b64decode(saved[name]), "<f8") for name in Fingerprint._fields
    )
    return Fingerprint(
        y_checksum.item(),
        offset_checksum.item(),
        checksums,
        columns.astype(np.intp),
        sketch.reshape(1 + len(columns), -1),
    )


def _serialize_float(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None


def _serialize_bounds(bounds: Array | None) -> list[float | None] | None:
    return None if bounds is None else list(map(_serialize_float, bounds.tolist()))


def _deserialize_bounds(saved: list[float | None] | None, infinity: float) -> Array | None:
    return None if saved is None else np.array([infinity if v is None else v for v in saved], float)


def _to_json(value: Any) -> Any:
    """Convert NumPy values to lists, and keys to strings."""
    if isinstance(value, dict):
        return {str(key): _to_json(item) for key, item in value.items()}
    return np.asarray(value).tolist()


def _deserialize_state(value: Any) -> Any:
    """Restore a transform's arrays, and the integer keys of a polynomial's coefficients."""
    if isinstance(value, dict):
        return {
            int(key) if key.isdigit() else key: _deserialize_state(item)
            for key, item in value.items()
        }
    return np.array(value, np.float64) if isinstance(value, list) else value


def _deserialize_fit(saved: JsonObject) -> FitRecord:
    params, factors = np.array(saved["params"], np.float64), saved["penalty_factors"]
    classes = np.array(saved["classes"], saved["class_dtype"])
    encoding, named = _deserialize_encoding(saved), saved["named"]
    family = make_family(len(classes), None, saved["family"] or saved["matrix_family"])
    class_factors = saved["class_factors"]
    n_columns = family.from_public(params).shape[-1] - 1
    shape = family.get_public_columns(n_columns + 1).shape
    if params.shape != shape or (encoding and encoding.n_columns != n_columns):
        raise ValueError("its parameters do not match its classes and columns")
    schema = Schema(
        Labels(classes, saved["positive_index"], saved["baseline_index"]),
        n_columns,
        encoding,
        tuple(named.items()),
        saved["drops_missing"],
        saved["needs_offset"],
        saved["zero_based"],
        saved["unseen"],
        is_ordinal=family.shares_slopes,
        matrix_family=saved["matrix_family"],
        class_factors=None if class_factors is None else np.array(class_factors, np.float64),
    )
    model = Model(
        family,
        l2=saved["l2"],
        l1=saved["l1"],
        penalty_factors=None if factors is None else np.array(factors, np.float64),
        l1_groups=None if saved["l1_groups"] is None else np.array(saved["l1_groups"], np.intp),
        lower_bounds=_deserialize_bounds(saved["lower_bounds"], -math.inf),
        upper_bounds=_deserialize_bounds(saved["upper_bounds"], math.inf),
        standardize=saved["standardize"],
        intercept=saved["has_intercept"],
        firth=saved["firth"],
        weights_are=saved["weights_are"],
        label_smoothing=saved["label_smoothing"],
        aliased=tuple(saved["aliased_columns"]),
    )
    training = Training(
        RowStatistics(
            **{
                name: saved["tally"][key]
                for name in RowStatistics._fields
                if (key := _ROW_STATS_KEYS.get(name, name)) in saved["tally"]
            }
        ),
        saved["tol"],
        saved["cost"] if saved["least_cost"] is None else saved["least_cost"],
        named.get("weights"),
        named.get("offset"),
        _decode_fingerprint(saved["fingerprint"]),
        named.get("groups"),
    )
    return FitRecord(
        params=params,
        status=Status[saved["status"].upper()],
        gap=math.nan if saved["gap"] is None else saved["gap"],
        model=model,
        schema=schema,
        training=training,
        label_results=tuple(
            LabelResult(Status[status.upper()], *np.array([cost, gap], float).tolist(), *counts)
            for status, cost, gap, *counts in saved["label_results"]
        ),
        **{name: saved[name] for name in ("cost", "n_iter", "n_passes", "plan")},
    )


def _deserialize_variable(saved: JsonObject) -> Variable:
    return Variable(
        saved["name"],
        None if saved["levels"] is None else tuple(saved["levels"]),
        tuple(saved.get("suffixes", [""])),
        saved.get("is_boolean", False),
        tuple(saved.get("unused_levels", ())),
    )


def _deserialize_expression(saved: JsonObject) -> Expression:
    states = list(map(_deserialize_state, saved["states"]))
    return Expression(saved["source"], tuple(saved["columns"]), states)


def _deserialize_encoding(saved: JsonObject) -> Encoding | None:
    columns, saved_formula, formula = saved["columns"], saved["formula"], None
    if columns is None:
        return None
    if saved_formula is None:
        terms = [
            Term((index,), (index,) if each.get("whole") else ())
            for index, each in enumerate(columns)
        ]
    else:
        terms = [Term(tuple(t["variables"]), tuple(t["whole"])) for t in saved_formula["terms"]]
        formula = Formula(
            saved_formula["text"],
            _deserialize_expression(saved_formula["response"]),
            tuple(map(_deserialize_expression, saved_formula["variables"])),
            tuple(term.variables for term in terms),
            saved["has_intercept"],
        )
        pairs = zip(columns, saved_formula["variables"], strict=True)
        columns = [column | {"suffixes": variable["suffixes"]} for column, variable in pairs]
    variables = tuple(map(_deserialize_variable, columns))
    return Encoding(variables, tuple(terms), formula, saved["column_types"])
