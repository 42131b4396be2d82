"""Several hosts that share PostgreSQL and an archive.

Each sandbox's row names one host, its owner, and only the owner locks and changes it. The name changes when
the owner hands the sandbox over, or when the owner's lease has ended.

`feature` joins the fleet and renews the `lease`, and `cluster` is what the kernel calls. `placement` chooses
a host, `migration` and `draining` change owners, and `replication` copies to and from shared storage.
`routing` and `ingress_relay` pass traffic to the owner, over the `link`.
"""
