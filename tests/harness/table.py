"""The jobs that the cases of tests/ranks run in."""

from dataclasses import dataclass, field

USUAL_SIZES = 1, 2, 3  # of a case that has no `ranks` mark


@dataclass(frozen=True)
class Row:
    """One job: how it is launched, and which cases it takes."""

    name: str
    ranks: int
    controller: str = "mpirun"
    env: dict = field(default_factory=dict)
    repeats: str = ""  # the mark of the cases that it runs after an earlier job; all by default
    once: bool = False  # as the mark of that name
    long: bool = False  # likewise, for its cases that an earlier job has run
    faults: str = ""  # a name, under which test_faults.py uses this controller and environment too

    def takes(self, item):
        """A case always runs in the first job that has one of its sizes."""
        if self.ranks not in _sizes(item):
            return False
        if not self.repeats or self.is_first_for(item):
            return True
        mark = item.get_closest_marker(self.repeats)
        return mark is not None and mark.args != (False,)

    def is_first_for(self, item):
        return self == next(row for row in JOBS if row.ranks in _sizes(item))

    @staticmethod
    def of(item):
        """The row of a pytest item, or None if that is not a case of tests/ranks."""
        row = item.callspec.params.get("job") if hasattr(item, "callspec") else None
        return row if isinstance(row, Row) else None


def _sizes(item):
    ranks = item.get_closest_marker("ranks")
    return ranks.args if ranks else USUAL_SIZES


# Every other job on several ranks sums its gradients in shared memory.
BY_HOROVOD = {"KVSTORE_HVD_SHARED_MEMORY": "0"}

JOBS = [
    Row("3 ranks", 3, faults="MPI"),
    Row("2 ranks", 2, env=BY_HOROVOD, repeats="by_horovod", once=True, faults="by Horovod"),
    Row("4 ranks", 4, once=True),
    Row("8 ranks", 8, once=True),
    Row("1 rank", 1, once=True, long=True),
    Row("2 under Gloo", 2, "gloo", repeats="under_gloo", once=True, long=True, faults="Gloo"),
]
