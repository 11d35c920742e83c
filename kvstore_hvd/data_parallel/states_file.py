"""save_states and load_states of a Trainer or a Module that trains on several ranks."""

from __future__ import annotations

import os
from collections.abc import Sequence

from mxnet.optimizer import Optimizer

from kvstore_hvd import files, messages, mxcompat
from kvstore_hvd.comm import handshake
from kvstore_hvd.comm.group import Group
from kvstore_hvd.data_parallel import states_parts
from kvstore_hvd.optim import split_tensors, states
from kvstore_hvd.optim.states import States
from kvstore_hvd.optim.states_fit import MisfitError, fit
from kvstore_hvd.optim.update import Update
from kvstore_hvd.params.param import Param
from kvstore_hvd.params.placement import name_share, split_over


class StatesFile:
    """Writes one replica's optimizer states as MXNet's ordinary file, and reads them back."""

    def __init__(
        self, group: Group, name: str, sharded: bool, params: Sequence[Param], update: Update
    ) -> None:
        self._group, self._name, self._sharded = group, name, sharded
        self._params, self._update = params, update
        self.service = f"{name}.states"  # under which the replica offers `load`

    @mxcompat.untracked()
    def save(self, path: str, with_optimizer: bool, step: int) -> None:
        path, optimizer = str(files.local_path(path)), self._update.updater.optimizer
        if self._sharded or self._shard_holders().size > 1:
            what = f"save_states of {self._name} (it is sharded, so all ranks must call it)"
            handshake.meet(self._group, what)
        data = states.dump(self._update.whole_states(), optimizer if with_optimizer else None)
        if place := name_share([param.placement for param in self._params]):
            part = states_parts.Part(step, int(optimizer.num_update), data)
            with handshake.failing_together(self._shard_holders()):
                states_parts.save(path, place, part)
        else:
            files.write_atomically(path, data)

    def request_load(self, path: str) -> None:
        """One rank's call is enough, and one rank's file."""
        files.look_again(file := files.local_path(path))
        content = {"path": str(file), "found": file.is_file()}
        handshake.request(self._group, f"load_states of {self._name}", self.service, content)

    def load(self, requests: dict[int, handshake.Facts]) -> None:
        """Runs on all ranks, once any of them has asked, and leaves whole states in the updater."""
        root = min(requests, key=lambda rank: (not requests[rank]["found"], rank))
        shards, own = self._shard_holders(), requests.get(self._group.rank)
        path = requests[root]["path"]
        if own and own["found"] and shards.size > 1:  # shards may lie in a file for each rank
            path = own["path"]
        slices = split_over(param.placement for param in self._params) or Group.alone()
        handshake.meet(slices, "load_states (the ranks of all slices must call it)")
        data: bytes | OSError = b""
        if root == self._group.rank or shards.size > 1:
            try:
                data = files.read_bytes(path)
            except OSError as error:
                data = error
        if shards.size == 1:
            data = self._group.broadcast_object(data, root)
        with handshake.failing_together(shards), handshake.failing_together(slices):
            if isinstance(data, OSError):
                raise data
            try:
                found, optimizer = states.parse(self._own_part(data, path), path)
                found = self._fit_all(found, optimizer, path)
            except MisfitError as reason:
                raise ValueError(
                    f"The optimizer states in {path} do not fit: {reason}. Load them into the "
                    "model that saved them, or use checkpoint.save, which loads on any layout of "
                    "ranks."
                ) from None
        device_id = next((p.arrays()[0].context.device_id for p in self._params if p.ready), 0)
        states.install(self._update.updater, found, optimizer, device_id)

    def _shard_holders(self) -> Group:
        """The replica's ranks, if each has states that the others lack."""
        return self._group if any(param.sums_itself for param in self._params) else Group.alone()

    def _own_part(self, data: bytes, path: str) -> bytes:
        parts, unfinished = states_parts.unpack(data)
        placements = [param.placement for param in self._params]
        place = name_share(placements)
        if unfinished:
            # Slices have just met, so their saves are over. Another stage may still be in its own.
            is_ours = (os.path.realpath(path), place) in states_parts.awaiting_others
            if is_ours and any(one.pipeline for one in placements):
                raise RuntimeError(
                    f"Not all stages have saved their states into {path} yet. Call save_states on "
                    "all of them, and then barrier(), before load_states."
                )
            messages.warn(
                f"The last save into {path} was not finished. The one before it is loaded."
            )
        if parts and place not in parts:
            raise MisfitError(
                f"they are those of {' and '.join(sorted(parts))}, "
                f"and this rank holds {place or 'the whole model'}"
            )
        return parts[place].data if parts else data

    def _fit_all(self, found: States, saved: Optimizer | None, path: str) -> States:
        optimizer = self._update.updater.optimizer if saved is None else saved
        placements = [param.placement for param in self._params]
        if any(one.holders for one in placements) and split_tensors.refuses(optimizer):
            raise MisfitError(f"their optimizer, {type(optimizer).__name__}, cannot update slices")
        # A file from one of MXNet's own stores is keyed by name.
        params = {key: param for param in self._params for key in (param.key, param.label)}
        fitted = {
            params[key].key: fit(state, params[key], optimizer, saved is not None)
            for key, state in found.items()
            if key in params
        }
        if unknown := [key for key in found if key not in params]:
            # MXNet ignores them, which is right for a model that has lost its last layers.
            if not fitted or name_share(placements):
                raise MisfitError(f"there is no parameter {unknown[0]!r} here")
            messages.warn(
                f"{path} has optimizer states for parameters that {self._name} lacks: {unknown}. "
                "They are ignored. Check that the file belongs to this model."
            )
        return fitted
