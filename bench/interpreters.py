"""The interpreters of the peers that cannot share jaxlogreg's environment.

glum has no build for Python 3.15, intelex fails with scikit-learn 1.10, adelie needs NumPy 1, and
glmnet, ordinal and survival run in R. An environment variable names the interpreter of each.
"""

import functools
import os
import shutil
import subprocess
from typing import NamedTuple


class _Requirement(NamedTuple):
    variable: str
    # Arguments with which the interpreter exits with 0 only if it has the package.
    probe_arguments: tuple[str, str]


_REQUIREMENTS = {
    "glum": _Requirement("GLUM_PYTHON", ("-c", "import glum")),
    "intelex": _Requirement("INTELEX_PYTHON", ("-c", "import sklearnex.linear_model")),
    "adelie": _Requirement("ADELIE_PYTHON", ("-c", "import adelie")),
    "glmnet": _Requirement("GLMNET_RSCRIPT", ("-e", "library(glmnet)")),
    "ordinal": _Requirement("ORDINAL_RSCRIPT", ("-e", "library(ordinal)")),
    "survival": _Requirement("SURVIVAL_RSCRIPT", ("-e", "library(survival)")),
}


def get_interpreter(package: str) -> str:
    """Return the absolute path of the interpreter that has `package`."""
    return os.path.abspath(shutil.which(os.environ[_REQUIREMENTS[package].variable]))


@functools.cache
def get_skip_reason(package: str) -> str | None:
    """Return why `package` cannot run, or None if it can."""
    variable, probe_arguments = _REQUIREMENTS[package]
    if not (value := os.environ.get(variable)):
        return f"{variable} is not set"
    if not shutil.which(value):
        return f"{variable}={value} is not executable"
    command = [get_interpreter(package), *probe_arguments]
    if subprocess.run(command, capture_output=True, check=False).returncode:
        return f"{variable}={value} cannot import {package}"
    return None
