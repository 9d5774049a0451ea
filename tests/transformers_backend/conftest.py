import pytest

import keepbit.transformers


@pytest.fixture(autouse=True, scope="package")
def registered():
    keepbit.transformers.register()
