"""Which trainers start a script's own pservers, and at which address the others reach those."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import socket
from collections.abc import Sequence
from typing import NamedTuple

from .. import _native
from .._errors import BadInput

_INTERFACE_VARIABLE = "BLOCKMAP_INTERFACE"
_LOOPBACK = "127.0.0.1"


class Machine(NamedTuple):
    identity: str
    """Equal for processes that reach each other on loopback."""
    name: str


class Address(NamedTuple):
    listened_on: str
    called: str


def this_machine() -> Machine:
    return Machine(_native.machine_identity(), socket.gethostname())


def first_ranks(machines: Sequence[Machine]) -> list[int]:
    """Of all trainers' machines, in rank order: the lowest rank on each."""
    firsts: dict[str, int] = {}
    for rank, machine in enumerate(machines):
        firsts.setdefault(machine.identity, rank)
    return list(firsts.values())


def _own_address_towards(host: str) -> str | None:
    with contextlib.suppress(OSError):
        for family, kind, _, _, target in socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM):
            # It only asks for a route, and sends nothing.
            with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(target)
                address = ipaddress.ip_address(probe.getsockname()[0])
                if not (address.is_loopback or address.is_link_local):
                    return str(address)
    return None


def address_among(machines: Sequence[Machine]) -> Address:
    own = this_machine()
    others = [machine.name for machine in machines if machine.identity != own.identity]
    if not others:
        return Address(_LOOPBACK, _LOOPBACK)
    if interface := os.environ.get(_INTERFACE_VARIABLE):
        if not (addresses := _native.addresses_of_interface(interface)):
            raise BadInput(
                f"{_INTERFACE_VARIABLE}: no interface {interface!r} is up and has an address"
            )
        return Address(addresses[0], addresses[0])
    # Not by its own name first, which Debian resolves to loopback.
    hosts = filter(None, [os.environ.get("MASTER_ADDR"), others[0], own.name])
    called = next(filter(None, map(_own_address_towards, hosts)), own.name)
    return Address("::" if ":" in called else "0.0.0.0", called)


def endpoint(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
