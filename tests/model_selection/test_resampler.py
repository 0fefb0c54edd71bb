import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxlogreg.inputs.reading import Data, read_table
from jaxlogreg.model_selection.resampler import make_resampler
from jaxlogreg.models.families.binomial import Binomial
from jaxlogreg.optimization.options import Model


@pytest.mark.parametrize("has_clusters", [True, False])
def test_stratified_resamples_have_the_design_variance_of_a_total(has_clusters):
    rng = np.random.default_rng(0)
    sizes, values = np.array([2, 2, 3, 5]), rng.normal(size=24)
    strata = np.repeat(np.arange(4), 2 * sizes)
    clusters = np.concatenate([np.arange(2 * size) // 2 for size in sizes])
    X, y = values[:, None], np.arange(24) % 2
    table = read_table(Data(X, y))[0]
    resampler = make_resampler(
        table, Model(Binomial()), clusters if has_clusters else None, strata, X, y
    )
    weights = np.concatenate(list(resampler.draw_weights(0, range(20_000))))
    assert_allclose(weights @ (strata[:, None] == np.arange(4)), np.tile(2 * sizes, (20_000, 1)))
    units = clusters if has_clusters else np.arange(24)
    variance = 0
    for in_stratum in strata == np.arange(4)[:, None]:
        totals = [values[in_stratum & (units == unit)].sum() for unit in set(units[in_stratum])]
        variance += len(totals) * np.var(totals, ddof=1)
    assert np.var(weights @ values) == pytest.approx(variance, rel=0.04)
