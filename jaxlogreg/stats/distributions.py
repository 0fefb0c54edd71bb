"""Tail probabilities and quantiles. SciPy's special functions take as long to import as a small
analysis takes, so only the t and F distributions import them.
"""

import math
from statistics import NormalDist

import numpy as np

from jaxlogreg.backends.arrays import Vector
from jaxlogreg.inputs.validation import as_level


def compute_critical_value(level: float, df: float = math.inf) -> float:
    """Return the half-width of a two-sided interval at `level`, in standard errors."""
    tail = (1 - as_level(level)) / 2
    if df == math.inf:
        return -NormalDist().inv_cdf(tail)
    from scipy.special import stdtrit

    return -float(stdtrit(df, tail))


def compute_two_sided_p_values(statistics: Vector, df: float = math.inf) -> Vector:
    """Return two-sided p-values from the normal distribution, or from t if `df` is finite."""
    if df == math.inf:
        tails = map(math.erfc, (abs(statistics).ravel() / math.sqrt(2)).tolist())
        return np.fromiter(tails, float).reshape(statistics.shape)
    from scipy.special import stdtr

    return np.asarray(2 * stdtr(df, -abs(statistics)))


def compute_upper_tail(statistic: float, df: int, df_denominator: float = math.inf) -> float:
    """Return the p-value of a chi-squared statistic, or of F if `df_denominator` is finite."""
    if df_denominator < math.inf:
        from scipy.special import fdtrc

        return float(fdtrc(df, df_denominator, statistic))
    if df == 0 or not statistic > 0:
        return 1.0 if df and statistic == 0 else math.nan
    # Each two degrees of freedom add one term of a Poisson sum.
    half, powers = statistic / 2, (twice / 2 for twice in range(df % 2, df, 2))
    terms = (math.exp(power * math.log(half) - half - math.lgamma(power + 1)) for power in powers)
    return min(df % 2 * math.erfc(math.sqrt(half)) + math.fsum(terms), 1.0)
