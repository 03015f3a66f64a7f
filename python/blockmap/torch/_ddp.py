"""Living with DistributedDataParallel, in which Trainer, accelerate and Lightning wrap any model.

It must leave tables alone, since it can neither broadcast nor reduce them. Where the job's
optimizers have all its other parameters, it reduces nothing either, so that each gradient crosses
the network once. Otherwise it works as ever, and the script's own optimizer trains the rest.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed.utils
from torch.nn.parallel import DistributedDataParallel

from ._instances import find_instances
from ._weight_placeholder import TableWeight

_IGNORED = "_ddp_params_and_buffers_to_ignore"
_HIDDEN = "_blockmap_hidden_from_ddp"
_STAND_IN = "blockmap_stand_in"

listeners: list[Callable[[DistributedDataParallel], None]] = []
"""They are told of each new one."""


def find_wrappers() -> list[DistributedDataParallel]:
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return []
    return [each for each in find_instances(DistributedDataParallel) if "reducer" in vars(each)]


def reduced_by(wrapper: DistributedDataParallel) -> list[torch.Tensor]:
    own = set(map(id, wrapper.parameters()))
    return [each for each in wrapper._module_parameters if each.requires_grad and id(each) in own]


def shared_by(wrapper: DistributedDataParallel) -> list[torch.Tensor]:
    """What it would keep the same on all ranks in plain PyTorch, tables included."""
    ignored = set(wrapper.parameters_to_ignore) - set(getattr(wrapper.module, _HIDDEN, ()))
    return [each for name, each in wrapper.module.named_parameters() if name not in ignored]


def sends_buffers(wrapper: DistributedDataParallel) -> bool:
    return bool(getattr(wrapper, "forward_sync_buffers", None) or wrapper.broadcast_buffers)


def _skip_reduction(wrapper: DistributedDataParallel, _: Any) -> None:
    wrapper.require_backward_grad_sync = wrapper.require_forward_param_sync = False


def stop_reducing(wrapper: DistributedDataParallel) -> Callable[[], None]:
    """Before each forward pass, since Lightning turns it on again. Returns what undoes it."""
    hook = wrapper.register_forward_pre_hook(_skip_reduction)

    def undo() -> None:
        hook.remove()
        wrapper.require_backward_grad_sync = True

    return undo


@contextlib.contextmanager
def _hiding(module: torch.nn.Module, tables: dict[str, TableWeight]) -> Iterator[bool]:
    """Yields whether the module has nothing else to train, which the constructor would refuse."""
    hidden = tables.keys() - set(getattr(module, _IGNORED, ()))
    setattr(module, _HIDDEN, sorted({*getattr(module, _HIDDEN, ()), *hidden}))
    # In one place PyTorch joins names with a dot even at the top.
    names = {*getattr(module, _IGNORED, ()), *tables, *(f".{name}" for name in tables)}
    setattr(module, _IGNORED, sorted(names))
    is_bare = not any(p.requires_grad for p in module.parameters() if type(p) is not TableWeight)
    if is_bare:
        device = next(iter(tables.values())).device
        module._parameters[_STAND_IN] = torch.nn.Parameter(torch.zeros(1, device=device))
    try:
        yield is_bare
    finally:
        module._parameters.pop(_STAND_IN, None)


def _hook_constructor() -> None:
    """PyTorch has no hook for it, and a table cannot know the module that will be wrapped."""
    construct = DistributedDataParallel.__init__

    @functools.wraps(construct)
    def hooked(self: Any, module: torch.nn.Module, *arguments: Any, **options: Any) -> None:
        named = module.named_parameters(remove_duplicate=False)
        tables = {name: each for name, each in named if isinstance(each, TableWeight)}
        with _hiding(module, tables) if tables else contextlib.nullcontext(False) as is_bare:
            construct(self, module, *arguments, **options)
        if is_bare:
            stop_reducing(self)
        for listener in listeners:
            listener(self)

    DistributedDataParallel.__init__ = hooked


def _hook_broadcast() -> None:
    """Lightning broadcasts a model for a test without DDP. Only values that trainers hold go."""
    broadcast = torch.distributed.utils._sync_params_and_buffers

    @functools.wraps(broadcast)
    def hooked(group: Any, tensors: list[torch.Tensor], *arguments: Any, **options: Any) -> None:
        tables = [each for each in tensors if isinstance(each, TableWeight)]
        held = [
            (torch.from_numpy(each.table.values_before_job()), each.device)
            for each in tables
            if each.table.is_held_by_trainers
        ]
        sent = [values.to(device) for values, device in held]
        others = [each for each in tensors if not isinstance(each, TableWeight)]
        broadcast(group, others + sent, *arguments, **options)
        for (values, _), received in zip(held, sent, strict=True):
            values.copy_(received)

    torch.distributed.utils._sync_params_and_buffers = hooked


_hook_constructor()
_hook_broadcast()
