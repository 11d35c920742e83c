"""The jobs that the cases of tests/ranks run in."""

import re
from dataclasses import dataclass, field

USUAL_SIZES = 1, 2, 3  # of a case that has no `ranks` mark


@dataclass(frozen=True)
class Row:
    """One job: how it is launched, and which cases it takes."""

    name: str
    ranks: int
    controller: str = "mpirun"
    env: dict = field(default_factory=dict)
    repeats: str = ""  # a pattern for the ids of cases that an earlier job runs too; all by default
    once: bool = False  # as the mark of that name
    faults: str = ""  # a name, under which test_faults.py uses this controller and environment too

    def takes(self, case, sizes):
        """A case always runs in the first job that has one of its sizes."""
        first = next((row for row in JOBS if row.ranks in sizes), None)
        repeated = re.search(self.repeats, case, re.VERBOSE)
        return self.ranks in sizes and (self == first or bool(repeated))

    @staticmethod
    def of(item):
        """The row of a pytest item, or None if that is not a case of tests/ranks."""
        row = item.callspec.params.get("job") if hasattr(item, "callspec") else None
        return row if isinstance(row, Row) else None


COLLECTIVES = "test_collectives|test_store.py|test_parallel_meshes|test_parallel_subsets"
# Gloo differs from MPI in its collectives, and in how small messages and headers travel.
TRANSPORT = f"""{COLLECTIVES}|test_sparse|test_compression|test_drift|test_join
|test_threads(?!.*(pool|child))
|test_disagreement|test_growth|test_fuzz|test_parallel_pipeline|test_parallel_broadcast
|test_parallel_sharded_uses.*(view|numbers|types)|test_sharding(?!.*every_built_in)|test_checkpoint.py(?!.*three_steps)"""
# Every other job on several ranks sums its gradients in shared memory.
BY_HOROVOD = {"KVSTORE_HVD_SHARED_MEMORY": "0"}
STEPS = """test_trainer|test_kernels|test_sharding|test_gradient_history|test_uneven_data|test_fuzz
|test_drift|test_clipping|test_parallel_sharded|test_states_files|test_checkpoint.py"""

JOBS = [
    Row("3 ranks", 3, faults="MPI"),
    Row("2 ranks", 2, env=BY_HOROVOD, repeats=f"{COLLECTIVES}|{STEPS}", faults="by Horovod"),
    Row("4 ranks", 4),
    Row("8 ranks", 8, once=True),
    Row("1 rank", 1, once=True),
    Row("2 under Gloo", 2, "gloo", repeats=TRANSPORT, once=True, faults="Gloo"),
]
