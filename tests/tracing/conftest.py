import gc

import pytest


@pytest.fixture(autouse=True, scope="module")
def small_heap():
    """Hide nothing here: `trace` asks the collector about the tensors and generators in these files' globals."""
    gc.unfreeze()
