"""Decides which addresses media may be fetched from, so that a request cannot reach the server's own network (SSRF)."""

import ipaddress
from contextlib import suppress

# IPv6 networks whose last four bytes are an IPv4 address: mapped, NAT64 and compatible.
_IPV4_EMBEDDINGS = [ipaddress.ip_network(network) for network in ("::ffff:0:0/96", "64:ff9b::/96", "::/96")]


def is_public(host: str) -> bool:
    """Return whether the text is an IP address of the public internet."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:  # such as 2130706433, which the system would read as an address
        return False
    if isinstance(address, ipaddress.IPv6Address):
        if any(address in network for network in _IPV4_EMBEDDINGS):
            return is_public(str(ipaddress.IPv4Address(address.packed[-4:])))
        if address.sixtofour or address.teredo or address.is_site_local or address.is_reserved:
            return False
    return address.is_global and not address.is_multicast


def is_allowed(allowed_media_hosts: str | None, hostname: str, address: str, port: int) -> bool:
    """Return whether --allowed-media-hosts names the host, the address that it resolved to, or a network of that."""
    spellings = set()
    for name in hostname, address:
        spellings |= {name, f"{name}:{port}", f"[{name}]", f"[{name}]:{port}"}
    entries = [entry.strip().lower() for entry in (allowed_media_hosts or "").split(",")]
    return any(entry in spellings or _is_in_network(address, entry) for entry in entries if entry)


def _is_in_network(address: str, network: str) -> bool:
    with suppress(ValueError):  # the entry is a name
        return ipaddress.ip_address(address) in ipaddress.ip_network(network, strict=False)
    return False
