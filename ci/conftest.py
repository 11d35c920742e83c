import pytest
from harness.hosts import Hosts, Unavailable


@pytest.fixture
def hosts():
    try:
        with Hosts() as made:
            yield made
    except Unavailable as reason:
        pytest.skip(f"network namespaces are not available here: {reason}")
