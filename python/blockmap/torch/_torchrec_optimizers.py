"""The ways in which a TorchRec script gives its parameters their optimizers."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

from .._errors import BadInput

_KEYED = "torchrec.optim.keyed"
# For each optimizer that a table can have as its own: our names for its arguments.
_OWN_OPTIMIZERS = {
    "SGD": ("sgd", {}),
    "Adagrad": ("adagrad", {"eps": "epsilon", "initial_accumulator_value": "initial_accumulator"}),
    "Adam": ("adam", {"eps": "epsilon"}),
}
_FBGEMM_DEFAULTS = {"lr": 0.01, "eps": 1e-8, "betas": (0.9, 0.999)}
_NO_EFFECT = ("lr", "betas", "foreach", "fused", "capturable", "differentiable")


def without_wrappers(optimizer: Any) -> list[Any]:
    """TorchRec's wrappers only give other names to the state of the optimizers within them."""
    if not _is_keyed(optimizer):
        return [optimizer]
    return [inner for part in _parts_of(optimizer) for inner in without_wrappers(part)]


def wrappers_in(optimizer: Any) -> Iterator[Any]:
    if _is_keyed(optimizer):
        yield optimizer
        for part in _parts_of(optimizer):
            yield from wrappers_in(part)


def _is_keyed(optimizer: Any) -> bool:
    return _KEYED in sys.modules and isinstance(optimizer, sys.modules[_KEYED].KeyedOptimizer)


def _parts_of(wrapper: Any) -> list[Any]:
    if type(wrapper) is sys.modules[_KEYED].KeyedOptimizerWrapper:
        return [wrapper._optimizer]
    if type(wrapper) is sys.modules[_KEYED].CombinedOptimizer:
        return [each for _, each in wrapper.optimizers]
    raise BadInput(
        f"a checkpoint cannot hold the state of TorchRec's {type(wrapper).__name__}; wrap the "
        "PyTorch optimizer within it, in the function that you give to KeyedOptimizerWrapper"
    )


def take_optimizer_in_backward(name: str, weight: Any) -> dict[str, Any]:
    """The settings of a table's own optimizer, for what `apply_optimizer_in_backward` gave it."""
    optimizers = vars(weight).get("_in_backward_optimizers", [])
    if not optimizers:
        return {}
    kind = type(optimizers[0]).__name__
    if groups := vars(optimizers[0]).get("param_groups"):
        options = groups[0]
    else:  # TorchRec's own classes only hold arguments for FBGEMM.
        options = _FBGEMM_DEFAULTS | weight._optimizer_kwargs[0]
    ours, names = _OWN_OPTIMIZERS.get(kind, (None, {}))
    unused = {"params", *names, *_NO_EFFECT, *(["eps"] if ours == "sgd" else [])}
    others = [key for key in options.keys() - unused if options[key]]
    if ours is None or others or len(optimizers) > 1:
        shown = f"{kind} with {min(others)}" if ours and others else kind
        raise BadInput(
            f"the pservers cannot run the {shown} that {name!r} has in its backward pass; use a "
            "plain SGD, Adagrad or Adam there, or give the table to the optimizer that you wrap"
        )
    settings = {"optimizer": ours, "learning_rate": float(options["lr"])}
    settings |= {own: options[theirs] for theirs, own in names.items() if theirs in options}
    if ours == "adam":
        settings["beta1"], settings["beta2"] = options["betas"]
    handles = sys.modules["torch.distributed.optim.apply_optimizer_in_backward"]
    for handle in handles.param_to_optim_hook_handle_map.pop(weight, []):
        handle.remove()
    # With the attribute, TorchRec's filter still keeps it out of the script's optimizer.
    weight._in_backward_optimizers = []
    return settings
