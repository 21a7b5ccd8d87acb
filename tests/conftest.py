import os
import warnings

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.update(NANWATCH_DEBUG="1", NANWATCH_LANG="en")

import pytest
from hypothesis import HealthCheck, settings

import nanwatch

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("NANWATCH_DIR", raising=False)


@pytest.fixture(autouse=True)
def warned():
    """Returns nanwatch's warnings since it was last called. A test fails on any that it does not collect."""

    def collect():
        messages = [str(warning.message) for warning in caught if warning.category is nanwatch.NanWatchWarning]
        caught.clear()
        return messages

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield collect
    assert collect() == []
