import pytest

from shoal.core import environment


@pytest.mark.parametrize("default", [False, True])
@pytest.mark.parametrize(
    ("value", "expected"),
    [("0", False), ("false", False), (" Off ", False), ("NO", False), ("1", True), ("true", True), ("on", True)],
)
def test_a_value_overrides_the_default(monkeypatch, value, expected, default):
    monkeypatch.setenv("SHOAL_FLAG", value)
    assert environment.get_flag("SHOAL_FLAG", default=default) is expected


@pytest.mark.parametrize("default", [False, True])
def test_an_unset_or_empty_variable_returns_the_default(monkeypatch, default):
    monkeypatch.delenv("SHOAL_FLAG", raising=False)
    assert environment.get_flag("SHOAL_FLAG", default=default) is default
    monkeypatch.setenv("SHOAL_FLAG", "")
    assert environment.get_flag("SHOAL_FLAG", default=default) is default
