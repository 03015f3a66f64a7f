"""Refuses parameters that each rank owns, which a job would replace by trainer 0's.

A script may put only some parts of its model in DistributedDataParallel, and give each rank other
tables under the same names. The sign of that is a parameter outside every DDP whose first values
differ between ranks. A script makes its DDPs one by one, perhaps after it has wrapped the
optimizer, so the check waits for a step.
"""

from __future__ import annotations

import zlib
from collections.abc import Mapping

import numpy as np
from torch.nn.parallel import DistributedDataParallel

from .._errors import BadInput
from .._native import Client, Reduction
from . import _ddp
from ._served import TorchServed
from ._table import TorchTable

_CHECKSUMS_AT_ONCE = 32_000


def _checksum(served: TorchServed) -> int:
    """Any table but a converted one is shared because the script says so."""
    if not isinstance(served, TorchTable):
        values = served.values()
    elif served.is_converted and served.has_own_values:
        values = served.read()
    else:
        return 0
    return zlib.crc32(np.ascontiguousarray(values).data)


class OwnParameters:
    def __init__(self, served: Mapping[int, TorchServed], *, has_company: bool) -> None:
        """Make it before the job replaces any values. `served` goes by the ids of parameters."""
        self._served = served
        self._checksums = list(map(_checksum, served.values())) if has_company else []
        self._differing: dict[int, TorchServed] = {}  # And outside every DDP so far.
        self._has_ddp = False

    def compare(self, client: Client) -> None:
        """All trainers must call it."""
        served = list(self._served.items())
        for start in range(0, len(self._checksums), _CHECKSUMS_AT_ONCE):
            own = np.array(self._checksums[start : start + _CHECKSUMS_AT_ONCE], "float64")
            extremes = np.concatenate([own, -own])
            client.all_reduce("comparing first values", Reduction.max, extremes)
            places = np.flatnonzero(extremes[: len(own)] != -extremes[len(own) :])
            self._differing.update(served[start + place] for place in places)

    def note_ddp(self, wrapper: DistributedDataParallel) -> None:
        for key in map(id, _ddp.shared_by(wrapper)):
            self._has_ddp |= key in self._served
            self._differing.pop(key, None)

    def check(self) -> None:
        for each in self._differing.values() if self._has_ddp else ():
            if isinstance(each, TorchTable) or each.is_optimized:
                raise BadInput(
                    f"{each.value.name!r} is outside the model's DistributedDataParallel and "
                    "starts with other values on each rank, so it is each rank's own, but a job "
                    "has one value for a name. To share it, put it in the DDP or give it the same "
                    "first values on all ranks. If ranks own different ones, have every rank make "
                    "them all from one seed, or leave them out of the model and the optimizer "
                    "that you wrap"
                )
