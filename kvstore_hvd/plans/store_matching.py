"""Tells which store of one rank is which store of another.

Making a store sends no message, since one rank may make one just to ask its rank. So the ranks
match their stores at first use, when each tells the others which unused stores it has. A store is
known by its *origin*, the place in the script that made it.

- Where all ranks have the same number of stores from one origin, those are each other's partners,
  in the order in which they were made. They may be used in any order, as threads do.
- Any other store is matched by the order of first use. That is certain if some rank has only one
  such store, or if the order in which they were made gives the same match. Otherwise nothing
  shows which of the two orders the script means, and it is refused.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence

# For each rank, the origins of its unused stores, the newest first.
Origins = Sequence[Sequence[Hashable]]


def partners(origins: Origins, using: Sequence[int], rank: int) -> list[int]:
    """`using` has the place of each rank's store in its list. Returns the places at which `rank`
    has those stores, or nothing if the order of first use makes them one store."""
    in_use = [(own[place], own[:place].count(own[place])) for own, place in zip(origins, using)]
    if not all(_is_common(origin, origins) for origin, _ in in_use):
        refuse_ambiguous(origins, using)
        return []
    places = []
    for origin, nth in dict.fromkeys(in_use):
        alike = [place for place, found in enumerate(origins[rank]) if found == origin]
        places.append(alike[nth])
    return places


def refuse_ambiguous(origins: Origins, using: Sequence[int]) -> None:
    """For stores that are about to be matched by the order of first use."""
    ages = set()
    for own, used in zip(origins, using):
        choices = [place for place, origin in enumerate(own) if not _is_common(origin, origins)]
        if len(choices) < 2 or used not in choices:
            return
        ages.add(choices.index(used))
    if len(ages) > 1:
        raise RuntimeError(
            "The ranks have made their stores by different lines, and begin to use them in "
            "different orders, so it is not clear which belong together. Make the stores by the "
            "same lines on all ranks, or make them in the order in which they are first used."
        )


def _is_common(origin: Hashable, origins: Origins) -> bool:
    return len({own.count(origin) for own in origins}) == 1
