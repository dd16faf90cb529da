"""Choosing the network interface on which a rank can be reached."""

import ipaddress
import os
import socket
from typing import Any

import psutil

_VARIABLE, _KEY = "GLOO_SOCKET_IFNAME", "ftpipe/address of the last rank"


def choose_interface(store: Any, is_last_rank: bool) -> None:
    """Name the one that leads to the other nodes. gloo would take the host name's address, on Ubuntu 127.0.1.1."""
    own = _address_towards(os.environ["MASTER_ADDR"])
    if is_last_rank:
        store.set(_KEY, own)
    if ipaddress.ip_address(own).is_loopback:
        # This is the first node, where the way to itself says nothing.
        own = _address_towards(store.get(_KEY).decode())
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address.partition("%")[0] == own for each in addresses):
            os.environ.setdefault(_VARIABLE, name)


def _address_towards(host: str) -> str:
    family, kind, _, _, address = socket.getaddrinfo(host, os.environ["MASTER_PORT"], type=socket.SOCK_DGRAM)[0]
    # Connecting a datagram socket only looks the route up. Nothing is sent.
    with socket.socket(family, kind) as probe:
        probe.connect(address)
        return str(probe.getsockname()[0]).partition("%")[0]
