"""The executor that a script in static mode sees."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import paddle
from numpy.typing import NDArray

from .._errors import BadInput
from .._job.member import Member
from ..multislot import Ragged
from ._program_replica import ProgramReplica
from ._scope import Scope
from ._tensors import CPU


def _with_lod(slot: Ragged) -> Any:
    lengths = np.diff(slot.offsets, append=len(slot.values)).tolist()
    return paddle.base.create_lod_tensor(slot.values.reshape(-1, 1), [lengths], CPU)


def _with_hashed(config: Any, hashed: str | Sequence[str]) -> Any:
    if not hashed:
        return config
    config = config or {"tables": {}}
    tables = config.get("tables") if isinstance(config, Mapping) else None
    if not isinstance(tables, Mapping) or not all(isinstance(v, Mapping) for v in tables.values()):
        raise BadInput(
            'beside `hashed`, table_config must be a dict {"tables": {NAME: {...}}}; in a file, '
            'give the table "hashed": true'
        )
    names = [hashed] if isinstance(hashed, str) else hashed
    marked = {name: {**tables.get(name, {}), "hashed": True} for name in names}
    return {**config, "tables": {**tables, **marked}}


def _feed(feed: Any) -> Mapping[str, Any]:
    # A DataLoader gives a list with one dict for each device.
    if isinstance(feed, list | tuple) and len(feed) == 1:
        (feed,) = feed
    if not isinstance(feed, Mapping | None):
        raise BadInput(
            f"the feed must be a dict, not {type(feed).__name__}; this executor has its program "
            "already"
        )
    return {k: _with_lod(v) if isinstance(v, Ragged) else v for k, v in (feed or {}).items()}


def _results(values: Sequence[Any], return_numpy: bool) -> list[Any]:
    return [np.array(each) for each in values] if return_numpy else list(values)


class DistributedExecutor(Member):
    """Runs the forward and backward ops of a static program, and leaves its update to pservers.

    It joins the job of `blockmap launch`, or else starts a pserver. `program` and `startup` are
    each a program after `minimize`, its bytes or a path, and default to Paddle's. They
    are not changed. What trainer 0's scope holds already replaces the startup program's values.
    `place` defaults to that of Paddle's own executor, which is a GPU if there is one.
    `table_config`, a dict or a file, and `hashed` are as in docs/tables.md.
    """

    _replica: ProgramReplica

    def __init__(
        self,
        program: Any = None,
        startup: Any = None,
        *,
        place: Any = None,
        scope: Any = None,
        loss_reduction: Literal["mean", "sum"] | None = None,
        table_config: Mapping[str, Any] | str | os.PathLike[str] | None = None,
        hashed: str | Sequence[str] = (),
    ) -> None:
        if paddle.in_dynamic_mode():
            raise BadInput("DistributedExecutor is for static mode; call paddle.enable_static()")
        if isinstance(program, paddle.CPUPlace | paddle.CUDAPlace):
            raise BadInput("give the program first, and the place as place=")
        program = paddle.static.default_main_program() if program is None else program
        startup = paddle.static.default_startup_program() if startup is None else startup
        framework = paddle.base.framework
        place = framework._current_expected_place_() if place is None else place
        place = framework._get_paddle_place(place)
        variables = Scope(paddle.static.global_scope() if scope is None else scope, place)
        config = _with_hashed(table_config, hashed)
        self._replica = ProgramReplica(program, startup, variables, loss_reduction, config)

    def run(
        self,
        feed: Any = None,
        fetch_list: Any = None,
        *,
        samples: int | None = None,
        return_numpy: bool = True,
    ) -> list[Any]:
        """One step. It returns once the parameters are updated.

        `samples` weighs this trainer's gradient in the mean. Give it on all trainers or on none.
        With 0, nothing is run or fetched.
        """
        values = self._replica.train(_feed(feed), self._replica.names_of(fetch_list), samples)
        return _results(values, return_numpy)

    def evaluate(self, feed: Any, fetch_list: Any, *, return_numpy: bool = True) -> list[Any]:
        """Runs the forward ops that `fetch_list` needs, in test mode. It is not a step."""
        values = self._replica.evaluate(_feed(feed), self._replica.names_of(fetch_list))
        return _results(values, return_numpy)

    def set_lr(self, value: float) -> None:
        """Replaces the rate of every optimizer, in a program that has no schedule."""
        self._replica.set_lr(float(value))

    def state_dict(self) -> dict[str, NDArray[Any]]:
        """Every persistable, tables and optimizer state too, for `set_program_state`.

        A hashed table gives `<name>@keys`, and its rows and their state in that order.
        """
        return self._replica.read_state()

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Sets some persistables or all. All trainers must call it, with the same names."""
        self._replica.write_state(state_dict)

    def add_rows(self, table: str, keys: Any, rows: Any) -> None:
        """Sets some keys of a hashed table, and leaves the others. All trainers must call it."""
        self._replica.add_rows(table, keys, rows)
