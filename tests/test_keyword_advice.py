"""An unknown keyword's error names its equivalent."""

import pytest

import jaxlogreg as jlr


@pytest.mark.parametrize(
    ("keyword", "expected"),
    [("C", "l2=1 /"), ("clusters", "summary"), ("strata", "groups="), ("weight", "'weights'")],
)
def test_an_unknown_keyword_names_its_equivalent(keyword, expected):
    with pytest.raises(TypeError, match=f"unexpected keyword argument '{keyword}'.*{expected}"):
        jlr.fit([[0.0], [1.0]], [0, 1], **{keyword: 1})
