"""Small fits and many of them, where the fixed cost of a call decides the time."""

import numpy as np

from bench import peers, targets
from bench.cases import Case, draw_labels
from bench.harness import Row, Target
from bench.worker import Variables, make_subject

_BOOTSTRAP_TARGET = Target("later", 5, 15)


def _make_firth_bootstrap_row(case: Case, resample_count: int) -> Row:
    """No peer has Firth's correction. Both answers are the fits of the same first resamples."""
    subject = make_subject(f"jlr.bootstrap(X, y, {resample_count}, firth=True).params[:4]")
    call = f"""
resamples = itertools.islice(draw_resamples(len(y), 0), {resample_count})
np.array([jlr.fit(X[rows], y[rows], firth=True).params for rows in resamples])[:4]"""
    loop = make_subject(call, "import itertools\nfrom bench.loops import draw_resamples")
    operation = f"bootstrap of {resample_count:,}, firth"
    return Row(
        operation, case, subject, [loop._replace(name="loop of fit")], target=_BOOTSTRAP_TARGET
    )


def _make_overlapping_labels(X: np.ndarray, y: np.ndarray) -> Variables:
    rng = np.random.default_rng(0)
    coef = rng.standard_normal(X.shape[1]) / X[:1000].std(axis=0)
    return {"overlapping_y": draw_labels(X @ coef, rng)}


def _make_separation_row(case: Case) -> Row:
    """The floor is the time of 10 fits of the same X without separation, and the aim 4."""
    peer = make_subject("jlr.fit(X, overlapping_y).params")._replace(name="fit, not separated")
    return targets.make_diagnosis_row(case, [peer])._replace(
        make_variables=_make_overlapping_labels, target=Target("later", 1 / 10, 1 / 4)
    )


ROWS = [
    *(
        targets.make_loop_row(Case("correlated", *shape), 200, [peers.STATSMODELS_NEWTON], target)
        for shape, target in (
            ((170, 3), Target("later", 1.2, 2)),
            ((1_300, 11), Target("later", 2, 4)),
        )
    ),
    *(
        peers.make_fit_row(Case("correlated", *shape), False, Target("later", 2.5, 4))
        for shape in ((9_000, 17), (60_000, 5))
    ),
    targets.make_script_row(Case("independent", 1_700, 13)),
    peers.make_bootstrap_row(Case("correlated", 1_000, 8, n_classes=4), 200, _BOOTSTRAP_TARGET),
    _make_firth_bootstrap_row(Case("correlated", 300, 6), 200),
    _make_separation_row(Case("separated", 600_000, 80)),
]
