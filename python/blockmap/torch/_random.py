"""PyTorch's random generators: the CPU's, and those of the GPUs that a trainer uses."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch

from .._job.generators import Generator


def _gpus_in_use(devices: Iterable[torch.device]) -> list[int]:
    """A script may put its model on a GPU without making that the current one."""
    of_model = [each.index for each in devices if each.type == "cuda"]
    return list(dict.fromkeys([*of_model, torch.cuda.current_device()]))


def generator(devices: Callable[[], Iterable[torch.device]]) -> Generator:
    """`devices` gives those of the model's parameters, which may move at any time.

    States go by order and not by a GPU's index, since a resumed trainer may be given another GPU.
    """

    last_of_cpu, last_bytes = None, b""

    def get_state() -> dict[str, Any]:
        nonlocal last_of_cpu, last_bytes
        # A state that is unchanged is the same object, and so is once in a resume point.
        now = torch.get_rng_state()
        if (data := now.numpy().tobytes()) != last_bytes:
            last_of_cpu, last_bytes = now, data
        gpus = _gpus_in_use(devices()) if torch.cuda.is_initialized() else []
        first, *others = [torch.cuda.get_rng_state(each) for each in gpus] or [None]
        state = {"cpu": last_of_cpu, "gpu": first}
        return (state | {"other_gpus": others}) if others else state

    def set_state(state: dict[str, Any]) -> None:
        torch.set_rng_state(state["cpu"])
        if state["gpu"] is None or not torch.cuda.is_available():
            return
        # Otherwise PyTorch would queue the states, and apply an earlier manual_seed after them.
        torch.cuda.init()
        saved = [state["gpu"], *state.get("other_gpus", ())]
        for gpu, each in zip(_gpus_in_use(devices()), saved, strict=False):
            torch.cuda.set_rng_state(each, gpu)

    return Generator(get_state, set_state, torch.manual_seed)
