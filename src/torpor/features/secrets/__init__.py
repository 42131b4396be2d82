"""Secrets, which are added to requests outside the guest.

`feature` stores them and serves them to the proxy, `sealing` validates and encrypts them, and `header_rules`
handles a sandbox's own headers.
"""
