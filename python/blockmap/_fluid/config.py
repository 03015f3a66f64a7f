"""Fluid's options, and what they mean to blockmap."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from .._errors import BadInput

# No variable is larger, so none is cut.
_MOST_ELEMENTS = 2**50

_NEEDS_A_COMMUNICATOR = "it needs Fleet's communicator; sync_mode=False trains without barriers"
_REFUSED_SWITCHES = {
    "enable_dc_asgd": "blockmap has no delay compensation; sync_mode=False is plain async training",
    "geo_sgd_mode": "blockmap's trainers send gradients, never differences of weights",
    "half_async": _NEEDS_A_COMMUNICATOR,
    "runtime_split_send_recv": _NEEDS_A_COMMUNICATOR,
    "completely_not_async": "use sync_mode=True",
}


@dataclass
class DistributeTranspilerConfig:
    """Fluid's options. `transpile` refuses, by name, those that blockmap cannot honour."""

    slice_var_up: bool = True
    split_method: Any = None
    """Fluid's `RoundRobin` gives Fluid's layout. The default is blockmap's balanced one."""
    min_block_size: int = 8192
    sync_mode: bool = True
    wait_port: bool = True
    loss_reduction: str | None = None
    """Not Fluid's: "mean" or "sum", for a loss that is not clearly either."""

    # Refused unless left like this.
    mode: str = "pserver"
    enable_dc_asgd: bool = False
    geo_sgd_mode: bool = False
    half_async: bool = False
    runtime_split_send_recv: bool = False
    completely_not_async: bool = False

    # Without effect: the block map is always logged, and the rest belong to refused modes.
    print_log: bool = False
    geo_sgd_need_push_nums: int = 100
    nccl_comm_num: int = 1
    use_hierarchical_allreduce: bool = False
    hierarchical_allreduce_inter_nranks: int = 0
    collective_mode: str | None = None


def transpile_options(config: DistributeTranspilerConfig, sync_mode: bool) -> dict[str, Any]:
    """The keywords for `blockmap.transpile`. `config` may also be Fluid's own."""
    if config.mode != "pserver":
        raise BadInput(
            f"config.mode = {config.mode!r} is not supported: blockmap plans for pservers; "
            "keep Fluid's transpiler for this mode"
        )
    for name, reason in _REFUSED_SWITCHES.items():
        if getattr(config, name):
            raise BadInput(f"config.{name} is not supported: {reason}")
    method = getattr(config.split_method, "__name__", config.split_method)
    if method not in (None, "RoundRobin"):
        raise BadInput(
            f"config.split_method = {method} is not supported: give RoundRobin for Fluid's "
            "layout, or None for a balanced one"
        )
    return {
        "target": "fluid-1.8",
        "mode": "sync" if sync_mode and config.sync_mode else "async",
        "policy": "balanced" if method is None else "round-robin",
        "min_block_size": config.min_block_size if config.slice_var_up else _MOST_ELEMENTS,
        "loss_reduction": getattr(config, "loss_reduction", None),
    }
