"""What a group and its collective_log keep must not grow with the owners that come and go."""

import pytest

from kvstore_hvd.comm import handshake
from kvstore_hvd.plans.stalls import Phase

pytestmark = pytest.mark.under_gloo


class Owner:
    def serve(self, requests):
        raise NotImplementedError


@pytest.mark.once
def test_names_and_services_that_come_and_go_leave_nothing(kv):
    group = kv._group

    def kept():
        counts = group.collective_log.status("", Phase.RUNNING).counts
        return len(counts) + len(group.services) + len(group.scratch._buffers)

    before = kept()
    for number in range(600):
        owner = Owner()
        handshake.offer(group, f"owner {number}", owner.serve)
        assert group.sum_numbers([number], f"owner {number}.sum") == number * kv.num_workers
    assert kept() - before < 300
