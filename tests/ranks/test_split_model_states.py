"""save_states and load_states where each rank holds a part of the model."""

import numpy as np
import pytest
from models import assert_parts_close
from test_meshes import Plain, Spread, train

from kvstore_hvd.data_parallel import states_parts

pytestmark = pytest.mark.splits


def grids(*sizes):
    cases = [pytest.param(s, marks=pytest.mark.ranks(np.prod(s)), id=str(s)) for s in sizes]
    return pytest.mark.parametrize("sizes", cases)


@grids((1, 2, 1), (1, 3, 1), (1, 1, 2), (1, 1, 3), (2, 2, 1), (2, 2, 2))
@pytest.mark.parametrize("one_path", [True, False])
def test_every_part_gets_its_own_states_back(kv, folder, sizes, one_path):
    spread, plain = Spread(sizes), Plain(sizes[0])
    path = folder / ("states" if one_path else str(kv.rank))
    for step in range(2):
        train(spread, [step], sizes[0])
        spread.trainer.save_states(path)
    kv.barrier()
    spread.trainer.load_states(path)
    train(spread, [2], sizes[0])
    train(plain, range(3), sizes[0])
    assert_parts_close(spread.model, plain.model, "data")
    assert len(list(folder.iterdir())) == (1 if one_path else kv.num_workers)


@grids((1, 2, 1), (1, 1, 2))
def test_states_of_another_part_or_of_the_whole_are_refused(kv, folder, sizes):
    spread, plain = Spread(sizes), Plain(1)
    for run, name in ((spread, "part"), (plain, "whole")):
        train(run, [0], 1)
        run.trainer.save_states(str(folder / f"{name}{kv.rank}"))
    kv.barrier()
    for name in ("part", "whole"):
        with pytest.raises(ValueError, match=r"do not fit.*checkpoint.save"):
            spread.trainer.load_states(folder / f"{name}{1 - kv.rank}")
    for run in (spread, plain):
        train(run, [1], 1)
    assert_parts_close(spread.model, plain.model, "data")


@grids((1, 2, 1), (1, 1, 2))
def test_a_save_that_one_part_missed_leaves_the_last_one(kv, folder, sizes):
    spread, path = Spread(sizes), folder / "states"
    for step in range(3):
        train(spread, [step], 1)
        if step == 0 or kv.rank == 0:
            spread.trainer.save_states(path)
        kv.barrier()
    if sizes == (1, 1, 2) and kv.rank == 0:
        with pytest.raises(RuntimeError, match="Not all stages have saved"):
            spread.trainer.load_states(path)
        states_parts.awaiting_others.clear()  # as in the job that follows a kill
    with pytest.warns(UserWarning, match="was not finished. The one before it is loaded"):
        spread.trainer.load_states(path)
    assert spread.trainer._optimizer.num_update == 1
    train(spread, [1], 1)
    kv.barrier()
    spread.trainer.save_states(path)
    kv.barrier()
    spread.trainer.load_states(path)
    assert spread.trainer._optimizer.num_update == 2
