import pytest

import keepbit.transformers


@pytest.fixture(autouse=True, scope="package")
def registered():
    keepbit.transformers.register()


@pytest.fixture
def small_groups(monkeypatch):
    """So that a tiny batch is cut into several."""
    monkeypatch.setattr("keepbit.transformers._unpadding.calls._CALL_ON_CPU", 2)
