"""Runs programs on the ranks and in one process, and gives each an outcome."""

import sys
import tempfile
import threading
import traceback
import warnings
from pathlib import Path
from typing import NamedTuple

import mxnet as mx

import kvstore_hvd
from fuzz import comparison
from fuzz.interpreter import Interpreter
from fuzz.programs import draw

SAME, ILL_CONDITIONED = "same", "ill-conditioned"
MXNET_REFUSED, WE_REFUSED, DIFFERS = "MXNet refused", "we refused", "differs"

# Parts of the messages with which the plugin may refuse a program that MXNet runs.
ALLOWED_REFUSALS = ("is a ShardedEmbedding whose gradient has not reached the owners",)
STUCK_SECONDS = 20


class Outcome(NamedTuple):
    """What became of one program, and why."""

    kind: str
    reason: str = ""

    @property
    def failed(self):
        allowed = any(part in self.reason for part in ALLOWED_REFUSALS)
        return self.kind == DIFFERS or (self.kind == WE_REFUSED and not allowed)


class Raised(NamedTuple):
    """An error that ended a run. It is `deliberate` if a raise statement of the plugin made it."""

    message: str
    deliberate: bool
    trace: str


def attempt(program, ranks, folder, **options):
    folder.mkdir(exist_ok=True)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return Interpreter(program, ranks, folder, **options).run()
    except Exception as error:
        last = traceback.extract_tb(error.__traceback__)[-1]
        ours = Path(kvstore_hvd.__file__).parent in Path(last.filename).parents
        lines = [line for line in str(error).splitlines() if line.strip()] or [""]
        message = lines[-1] if isinstance(error, mx.MXNetError) and not ours else lines[0]
        message = f"{type(error).__name__}: {message}"
        return Raised(message, ours and last.line.startswith("raise"), traceback.format_exc(-6))


def complain(reason, program):
    print(f"{reason}\n{program}", file=sys.stderr, flush=True)


def drain():
    """An operator's error surfaces at a later wait, which must not be the next program's."""
    try:
        mx.nd.waitall()
    except mx.MXNetError:
        drain()


class Trials:
    """All ranks call `outcomes` with the same programs, and get the same answer."""

    def __init__(self, world, sharded_weights=None):
        self.world, self.ranks, self.sharded_weights = world, world.num_workers, sharded_weights

    def draw(self, seed):
        return draw(seed, self.ranks, self.sharded_weights)

    def outcomes(self, programs):
        with tempfile.TemporaryDirectory() as own:
            shared = Path(self.world.broadcast_object(own))
            return self.compare(programs, Path(own), shared)

    def compare(self, programs, own, shared):
        # Each rank is the one process for its share of the programs.
        share = range(self.world.rank, len(programs), self.ranks)
        expected = {index: self.alone(programs[index], own) for index in share}
        decided = self.merge({index: unusable(seen) for index, seen in expected.items()})
        found = {}
        for index, program in enumerate(programs):
            if not decided[index]:
                found[index] = [self.on_ranks(program, shared / str(index))]
                if program.twin:
                    found[index].append(self.on_ranks(program, shared / f"{index} twin", True))
        judged = {
            index: decided[index] or self.judge(programs[index], found[index], expected[index], own)
            for index in share
        }
        return [outcome for _, outcome in sorted(self.merge(judged).items())]

    def alone(self, program, folder, shuffle=None):
        seen = attempt(program, self.ranks, folder, alone=True, shuffle=shuffle)
        drain()
        return seen

    def merge(self, own):
        return {key: one for part in self.world.allgather_object(own) for key, one in part.items()}

    def on_ranks(self, program, folder, as_twin=False):
        """Ranks that fall out of step end the job, so the program is printed before that."""
        reasons = ["Stuck"]
        alarm = threading.Timer(STUCK_SECONDS, lambda: complain("\n".join(reasons), program))
        alarm.daemon = True
        alarm.start()
        seen = attempt(program, self.ranks, folder, as_twin=as_twin)
        reasons += [seen.trace] if isinstance(seen, Raised) else []
        try:
            drain()
            return self.world.allgather_object(seen)
        except Exception:
            complain(seen.trace if isinstance(seen, Raised) else "Out of step", program)
            raise
        finally:
            alarm.cancel()

    def judge(self, program, runs, expected, folder):
        """`runs` has what each rank saw in the program, and then in its twin."""
        for seen_by_rank in runs:
            if outcome := refusal(seen_by_rank):
                return outcome
        seen_by_rank, noise = runs[0], program.model["noise"]
        staged = program.mesh.get("pipeline", 1) > 1
        alike = [name for name in expected if not ("batch_norm" in noise and is_own(name))]
        if fault := comparison.replica_fault(seen_by_rank, alike, staged):
            return Outcome(DIFFERS, fault)
        gaps = {}
        if program.twin == "plain":
            for seen, twin in zip(*runs):
                gaps.update(comparison.gaps(seen, twin))
        elif program.twin:
            for rank, (seen, twin) in enumerate(zip(*runs)):
                if difference := comparison.first_difference(seen, twin):
                    return Outcome(DIFFERS, f"from its twin on rank {rank}: {difference}")
        if not noise:
            found = {name: value for seen in seen_by_rank for name, value in seen.items()}
            gaps.update(comparison.gaps(found, expected))
        if not gaps:
            return Outcome(SAME)
        perturbed = [self.alone(program, folder, shuffle) for shuffle in (1, 2, 3)]
        if not (gaps := comparison.beyond_rounding(gaps, expected, perturbed)):
            return Outcome(ILL_CONDITIONED, "rounding moves the one process as far")
        name, gap = next(iter(gaps.items()))
        return Outcome(DIFFERS, f"{name} is off by {gap:.1e}")


def is_own(name):
    """Whether it depends on plain BatchNorm's statistics, of which each rank has its own."""
    return name.endswith(("running_mean", "running_var", "output "))


def refusal(seen_by_rank):
    errors = {rank: one for rank, one in enumerate(seen_by_rank) if isinstance(one, Raised)}
    if not errors:
        return None
    messages = {error.message for error in errors.values()}
    deliberate = all(error.deliberate for error in errors.values())
    if len(errors) == len(seen_by_rank) and len(messages) == 1 and deliberate:
        return Outcome(WE_REFUSED, errors[0].message)
    rank = min(errors, key=lambda rank: errors[rank].deliberate)
    return Outcome(DIFFERS, f"rank {rank} raised {errors[rank].message}\n{errors[rank].trace}")


def unusable(expected):
    if isinstance(expected, Raised):
        return Outcome(MXNET_REFUSED, expected.message)
    if not comparison.is_finite(expected):
        return Outcome(ILL_CONDITIONED, "the one process reaches NaN or infinity")
    return None
