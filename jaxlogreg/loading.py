"""`load`, for each kind of file that the library saves."""

__lazy_modules__ = ["jaxlogreg.comparison.race_file", "jaxlogreg.comparison.results"]

from jaxlogreg.api.model_file import RACE_FORMAT, FileFormat, FilePath, JsonObject, read_document
from jaxlogreg.api.multilabel import MultilabelFit
from jaxlogreg.api.result import Fit
from jaxlogreg.api.serialization import deserialize_record
from jaxlogreg.comparison.race_file import deserialize_race
from jaxlogreg.comparison.results import Comparison


def load(path: FilePath) -> "Fit | Comparison":
    """Return the model or the race that `save` wrote, in this release or an earlier one."""
    file_format, content = read_document(path)
    if file_format.kind == RACE_FORMAT.kind:
        return Comparison(**vars(deserialize_race(content, path)))
    return load_fit(file_format, content, path)


def load_fit(file_format: FileFormat, content: JsonObject, path: FilePath) -> Fit:
    record = deserialize_record(content, file_format.version, path)
    return (MultilabelFit if record.label_results else Fit)(**vars(record))
