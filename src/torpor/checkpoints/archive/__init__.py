"""The `archive` tier: checkpoints as deduplicated, compressed chunks in a folder or a bucket.

    torpor-archive.json                  the format's version, and whether and with which key it is encrypted
    projects/PROJECT/packs/NAME          many chunks behind a table of them; never changed, no name reused
    projects/PROJECT/manifests/ID        one checkpoint: the chunks that hold its trees
    projects/PROJECT/condemned/NAME      an empty mark: rely on that pack no more

No lock, lease or clock keeps saves and collections apart, so any number of hosts may run both. Each side
writes first and looks second, so one of them always sees the other:

- A save writes its manifest, then checks that all it needs is in packs that are not condemned.
- A collection condemns packs, then reads the manifests, and copies out what they need before it deletes.

Everything here blocks, but for `jobs`, through which the daemon runs it in a process of its own.
"""
