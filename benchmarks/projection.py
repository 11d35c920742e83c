"""What a latency and bandwidth model, fitted on 2 ranks, predicts for many. One rank is a host."""

import math

RANKS = 2, 16, 64, 256, 1024
BUCKET_BYTES = 4 << 20


def project(gigabit):
    """A sentence on the fit, and a table of ResNet-50's step."""

    def found(measure, workload, contender):
        key = measure, workload, contender
        return next(r for r in gigabit if (r["measure"], r["workload"], r["contender"]) == key)

    sync = found("sync", "resnet50", "ours")
    buckets = math.ceil(sync["bytes"] / BUCKET_BYTES)
    latency = found("sum", 4, "ours")["ms"]
    per_byte = (sync["ms"] - buckets * latency) / sync["bytes"]

    def network(ranks, sent, gathers):
        """Rounds of negotiation and of MPI's halving and doubling grow as log2(ranks)."""
        on_the_wire = sent * (ranks - 1) if gathers else 2 * sent * (ranks - 1) / ranks
        return (buckets + 1) * latency * math.log2(ranks) + on_the_wire * per_byte

    lines = []
    for name in ("ours", "ours fp16", "ours 1bit", "ours powersgd"):
        step = found("step", "resnet50", name)
        model = step["sent"], name.endswith("bit")
        # What the model does not explain on 2 ranks is computation, which stays as it is.
        rest = step["ms"] - network(2, *model)
        lines.append([name, *(f"{rest + network(ranks, *model):.0f}" for ranks in RANKS)])
    text = (
        f"ResNet-50's step with Adam at 1 Gbit/s, in ms. Fitted: {latency:.2f} ms a collective, "
        f"and {1 / per_byte / 1000:.0f} MB/s. The column for 2 ranks is measured."
    )
    return text, ["ranks", *RANKS], lines
