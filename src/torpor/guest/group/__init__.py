"""Connections between the members of a group.

A program's connection ends on its own guest's loopback, and the guest agents carry its bytes. So all of its
state is in the two guests, and in every checkpoint of them.

- `link`: the reliable session between two guest agents, which the daemon only relays.
- `ports`: which ports this guest offers, and dialling them for another member.
- `peer`: another member's address in this guest, and the ports that are open on it.
- `proxied`: requests for a member that a program has sent to the proxy.
"""
