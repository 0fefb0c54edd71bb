"""R's results for whole analyses."""

import json

import pandas as pd

from tests.support import shared_file


def load_analysis(name, file_name="analysis.json"):
    """Return a case of a file of R's results, and its table."""
    case = json.loads(shared_file(file_name).read_text())[name]
    return case, pd.read_csv(shared_file(case["file"]))
