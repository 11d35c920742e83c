import pytest
from harness.hosts import Hosts, Unavailable


@pytest.fixture
def hosts(request):
    """A test may give the arguments of Hosts as an indirect parameter."""
    try:
        with Hosts(**getattr(request, "param", {})) as made:
            yield made
    except Unavailable as reason:
        pytest.skip(f"network namespaces are not available here: {reason}")
