"""The envelope of a saved model or race: versioned JSON with a digest, written atomically."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

type FilePath = str | os.PathLike[str]
type JsonObject = dict[str, Any]


class FileFormat(NamedTuple):
    kind: str
    version: int

    @property
    def name(self) -> str:
        return f"jaxlogreg {self.kind}"


MODEL_FORMAT, RACE_FORMAT = FileFormat("model", 3), FileFormat("race", 1)


def write_document(file_format: FileFormat, content: JsonObject, path: FilePath) -> None:
    """Write `content`. A concurrent reader sees the old file or the new one, never a part."""
    envelope = {
        "format": file_format.name,
        "version": file_format.version,
        "sha256": _compute_digest(content),
        file_format.kind: content,
    }
    text = json.dumps(envelope, indent=1, allow_nan=False)
    try:
        _replace_file(os.path.realpath(path), f"{text}\n".encode())
    except OSError as error:
        raise type(error)(error.errno, error.strerror, os.fspath(path)) from None


def _replace_file(target: str, content: bytes) -> None:
    temporary = os.path.join(os.path.dirname(target), f".{os.urandom(16).hex()}.part")
    try:
        with open(temporary, "xb") as file:
            with contextlib.suppress(FileNotFoundError):
                os.chmod(temporary, os.stat(target).st_mode)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, target)
    except BaseException:
        Path(temporary).unlink(missing_ok=True)
        raise


def read_document(path: FilePath) -> tuple[FileFormat, JsonObject]:
    """Return the format of a file and its content."""
    try:
        with open(path, "rb", buffering=0) as file:
            envelope = json.loads(file.read())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is damaged, or is not a saved model or race: {error}") from None
    name = envelope.get("format") if isinstance(envelope, dict) else None
    latest = next((known for known in (MODEL_FORMAT, RACE_FORMAT) if known.name == name), None)
    if latest is None:
        raise ValueError(f"{path} is not a model that jaxlogreg saved, nor a race")
    version, content = envelope.get("version", 0), envelope.get(latest.kind, {})
    if isinstance(version, int) and version > latest.version:
        raise ValueError(
            f"{path} has format version {version}, and this jaxlogreg reads up to "
            f"{latest.version}. Upgrade jaxlogreg."
        )
    is_known_version = version in range(1, latest.version + 1)
    if not is_known_version or envelope.get("sha256") != _compute_digest(content):
        raise ValueError(f"{path} is damaged: it has changed since it was saved")
    return latest._replace(version=version), content


@contextlib.contextmanager
def report_damage(path: FilePath) -> Iterator[None]:
    """Turn what content of the wrong structure raises into one `ValueError`."""
    try:
        yield
    except (AttributeError, LookupError, RecursionError, SyntaxError, TypeError, ValueError) as e:
        raise ValueError(f"{path} is damaged: {e!r}") from None


def _compute_digest(content: JsonObject) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
