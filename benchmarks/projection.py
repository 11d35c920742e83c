"""What a latency and bandwidth model predicts for many ranks. One rank is a host.

Its times are fitted on 2 ranks, and its bytes follow those that were counted on up to 16.
"""

import math

RANKS = 2, 16, 64, 256, 1024
BUCKET_BYTES = 4 << 20


def project(times, traffic):
    """A sentence on the fit, and a table of ResNet-50's step."""

    def found(measure, workload, contender):
        key = measure, workload, contender
        return next(r for r in times if (r["measure"], r["workload"], r["contender"]) == key)

    sync = found("sync", "resnet50", "ours")
    buckets = math.ceil(sync["bytes"] / BUCKET_BYTES)
    latency = found("sum", 4, "ours")["ms"]
    per_byte = (sync["ms"] - buckets * latency) / sync["bytes"]

    def network(name, ranks):
        """Rounds of negotiation and of MPI's halving and doubling grow as log2(ranks)."""
        collectives = buckets * (2 if _is_tallied(name, ranks) else 1) + 1
        sent = found("step", "resnet50", name)["sent"] * _growth(name, ranks, traffic)
        return collectives * latency * math.log2(ranks) + sent * per_byte

    lines = []
    for name in ("ours", "ours fp16", "ours 1bit", "ours powersgd"):
        # What the model does not explain on 2 ranks is computation, which stays as it is.
        rest = found("step", "resnet50", name)["ms"] - network(name, 2)
        lines.append([name, *(f"{rest + network(name, ranks):.0f}" for ranks in RANKS)])
    text = (
        f"ResNet-50's step with Adam at 1 Gbit/s, in ms. Fitted: {latency:.2f} ms a collective, "
        f"and {1 / per_byte / 1000:.0f} MB/s. The column for 2 ranks is measured, and so is the "
        "growth of the bytes up to 16."
    )
    return text, ["ranks", *RANKS], lines


def _is_tallied(name, ranks):
    return name == "ours 1bit" and ranks > 2


def _growth(name, ranks, traffic):
    """A rank's bytes over those on 2 ranks. All but 1bit travel by allreduce."""

    def in_theory(count):
        """A value takes one bit on its way to the rank that adds it, and then those of a count."""
        copies = 1 + count.bit_length() if _is_tallied(name, count) else 2
        return copies * (count - 1) / count

    like = name if name == "ours 1bit" else "ours"
    counted = {row["ranks"]: row["on_link"] for row in traffic if row["contender"] == like}
    nearest = max(count for count in counted if count <= ranks)
    return counted[nearest] / counted[2] * in_theory(ranks) / in_theory(nearest)
