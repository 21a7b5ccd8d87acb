import os
import warnings

os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest
from hypothesis import HealthCheck, settings

import nanwatch

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    """Each test runs in an empty folder, and fails on any warning of nanwatch's that it does not expect."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("NANWATCH_DIR", raising=False)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield tmp_path
    assert [str(warning.message) for warning in caught if warning.category is nanwatch.NanWatchWarning] == []
