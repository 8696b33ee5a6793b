"""A gloo group beside the job's own, on which ranks agree on small things without a GPU waiting.

It has to work wherever NCCL does, and at any scale. So it listens on the interface that reaches the
other nodes, whatever the host's name resolves to, and a rank connects only to those it talks to.
"""

import ipaddress
import os
import socket
from collections.abc import Callable
from datetime import timedelta
from typing import Any
from unittest import mock
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from shardplan.runtime.distributed.groups import chosen_timeout

_INTERFACE = "GLOO_SOCKET_IFNAME"
_ANY_PORT = 9
_made: WeakKeyDictionary[Any, dict[int, Any]] = WeakKeyDictionary()


def host_group(size: int) -> Any:
    """This rank's group, among groups of `size` consecutive ranks. Every rank calls this."""
    if dist.get_backend() == "fake":
        return None
    groups = _made.setdefault(dist.group.WORLD, {})
    if size not in groups:
        with mock.patch.dict(os.environ, _gloo_settings()):
            groups[size] = dist.new_subgroups(size, timeout=chosen_timeout(), backend="gloo")[0]
        # Connecting waits for the peer with no limit of ours, so it is done while all are here.
        all_reduce_by_doubling(groups[size], torch.zeros(1, device="cpu"), torch.add)
    return groups[size]


def all_reduce_by_doubling(
    group: Any,
    own: Tensor,
    combine: Callable[[Tensor, Tensor], Tensor],
    wait: timedelta | None = None,
) -> Tensor:
    """Combine all ranks' tensors in about log2(ranks) hops, where gloo's rings take one a rank.

    Raises `RuntimeError` if a hop takes longer than `wait`.
    """

    def trade(peer: int, sent: Tensor | None, receives: bool = True) -> Tensor:
        arrived = torch.empty_like(own)
        works: list[Any] = []
        if receives:
            works.append(dist.irecv(arrived, group=group, group_src=peer))
        if sent is not None:
            works.append(dist.isend(sent, group=group, group_dst=peer))
        for work in works:
            work.wait(wait) if wait else work.wait()
        return arrived

    rank, size = group.rank(), group.size()
    hops = size.bit_length() - 1
    core = 2**hops
    # Each rank beyond the largest power of two has a partner within it act on its behalf.
    if rank >= core:
        return trade(rank - core, own)
    has_partner = rank + core < size
    total = combine(own, trade(rank + core, None)) if has_partner else own
    for hop in range(hops):
        total = combine(total, trade(rank ^ 2**hop, total))
    if has_partner:
        trade(rank + core, total, receives=False)
    return total


def _gloo_settings() -> dict[str, str]:
    settings = {"TORCH_GLOO_LAZY_INIT": "1"}
    # A job that already runs on gloo has shown that its settings work.
    if "gloo" not in dist.get_backend_config():
        address = _own_address()
        if address and not os.environ.get(_INTERFACE) and (name := interface_with(address)):
            settings[_INTERFACE] = name
    return settings


def _own_address() -> str | None:
    """The address by which the other ranks can reach this one. Every rank calls this."""
    own = address_towards(os.environ.get("MASTER_ADDR"))
    everyones: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, own)
    # On the master's node its name often resolves to the loopback, which the others cannot reach.
    if own and _is_loopback(own):
        remote = next((each for each in everyones if each and not _is_loopback(each)), None)
        return address_towards(remote) or own
    return own


def address_towards(host: str | None) -> str | None:
    """The local address that the routing table picks for `host`. Nothing is sent."""
    if not host:
        return None
    try:
        family, *_, address = socket.getaddrinfo(host, _ANY_PORT, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(address)
            return str(probe.getsockname()[0])
    except OSError:
        return None


def interface_with(address: str) -> str | None:
    import psutil  # type: ignore[import-untyped]

    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address.partition("%")[0] == address for each in addresses):
            return str(name)
    return None


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
