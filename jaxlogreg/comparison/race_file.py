"""A race on disk: JSON that holds data only. docs/solvers.md describes it."""

import contextlib
import math

import numpy as np

from jaxlogreg.api.model_file import (
    MODEL_FORMAT,
    RACE_FORMAT,
    FilePath,
    JsonObject,
    report_damage,
    write_document,
)
from jaxlogreg.api.result import Fit
from jaxlogreg.api.serialization import deserialize_record, serialize_record
from jaxlogreg.backends.arrays import Vector
from jaxlogreg.comparison.record import RUN_STATS_KEYS, RaceRecord, SolverResult, Trial
from jaxlogreg.optimization.status import Status
from jaxlogreg.solvers.runner import RunStatistics
from jaxlogreg.solvers.sweep import SweepValue

_REQUIRED_CURVES = frozenset({"iteration", "passes", "seconds", "cost", "grad_norm"})


def save_race(race: RaceRecord, path: FilePath) -> None:
    content = {
        "solvers": [_serialize_result(*item) for item in race.solver_results.items()],
        "optimum": _serialize_float(race.optimum),
        "precondition": race.precondition,
        "gaps": race.gaps,
        "notes": race.notes,
        "signature": race.signature,
        "reads_on_device": race.reads_on_device,
        "model_version": MODEL_FORMAT.version,
    }
    write_document(RACE_FORMAT, content, path)


def deserialize_race(content: JsonObject, path: FilePath) -> RaceRecord:
    def deserialize_fit(model: JsonObject | None) -> Fit | None:
        version = content["model_version"]
        # The curves do not depend on the models, so a later model format loses only `runs`.
        if model is None or version > MODEL_FORMAT.version:
            return None
        return Fit(**vars(deserialize_record(model, version, path)))

    with report_damage(path):
        results = {
            str(saved["label"]): _deserialize_result(saved, deserialize_fit(saved["model"]))
            for saved in content["solvers"]
        }
        if len({tuple(t.curves) for result in results.values() for t in result.trials}) != 1:
            raise ValueError("it has no runs, or runs with different curves")
        return RaceRecord(
            results,
            float(content["optimum"]),
            bool(content["precondition"]),
            tuple(map(float, content["gaps"])),
            list(map(str, content["notes"])),
            dict(content["signature"]),
            bool(content["reads_on_device"]),
        )


def _serialize_float(number: float) -> float | str:
    """JSON has no NaN or infinity, so those are the strings that `float` reads."""
    return float(number) if math.isfinite(number) else str(float(number))


def _serialize_value(value: SweepValue) -> object:
    """A swept value that JSON cannot hold, such as a schedule, is saved as its text."""
    if isinstance(value, dict):
        return {str(name): _serialize_value(option) for name, option in value.items()}
    if isinstance(value, float):
        return _serialize_float(value)
    return value if isinstance(value, int | str | None) else str(value)


def _serialize_result(label: str, result: SolverResult) -> JsonObject:
    model = None
    # A model that contains code, such as `loss=`, cannot be saved. Its curves can.
    with contextlib.suppress(TypeError, ValueError):
        model = result.fit and serialize_record(result.fit)
    return {
        "label": label,
        "option_names": result.option_names,
        "groups": [
            {"trials": list(map(_serialize_trial, trials))}
            | ({"value": _serialize_value(trials[0].value)} if result.is_sweep else {})
            for trials in result.trials_by_value
        ],
        "best_trial": [trial is result.best for trial in result.trials].index(True),
        "model": model,
    }


def _serialize_trial(trial: Trial) -> JsonObject:
    return {
        "seed": trial.seed,
        "status": str(trial.status),
        "objective_difference": trial.objective_difference,
        "totals": {key: _serialize_float(getattr(trial.run_stats, key)) for key in RUN_STATS_KEYS},
        # A list keeps the order of the columns, which the digest's sorted keys do not cover.
        "curves": [
            {"name": name, "values": list(map(_serialize_float, curve.tolist()))}
            for name, curve in trial.curves.items()
        ],
    }


def _deserialize_result(saved: JsonObject, fit: Fit | None) -> SolverResult:
    groups = [
        [_deserialize_trial(trial, group.get("value", math.nan)) for trial in group["trials"]]
        for group in saved["groups"]
    ]
    best = [trial for trials in groups for trial in trials][saved["best_trial"]]
    return SolverResult(groups, best, fit, tuple(saved["option_names"]))


def _deserialize_trial(saved: JsonObject, value: SweepValue) -> Trial:
    curves: dict[str, Vector] = {
        curve["name"]: np.array(list(map(float, curve["values"]))) for curve in saved["curves"]
    }
    lengths = set(map(len, curves.values()))
    if not curves.keys() >= _REQUIRED_CURVES or len(lengths) != 1 or 0 in lengths:
        raise ValueError("a run's curves are missing, empty or of unequal length")
    run_stats = RunStatistics(*(float(saved["totals"][key]) for key in RUN_STATS_KEYS))
    status = Status[saved["status"].upper()]
    return Trial(
        value, int(saved["seed"]), status, run_stats, curves, saved["objective_difference"]
    )
