"""The `archive` tier: checkpoints as deduplicated, compressed chunks in a folder or a bucket.

    torpor-archive.json                  the format's version, and whether and with which key it is encrypted
    projects/PROJECT/packs/NAME          many chunks behind a table of them; never changed, no name reused
    projects/PROJECT/manifests/ID        one checkpoint: the chunks that hold its trees
    projects/PROJECT/condemned/NAME      an empty mark: that pack is to be deleted

No lock, lease or clock keeps saves and collections apart, so any number of hosts may run both. Each side
writes first and looks second, so one of them always sees the other:

- A save writes its manifest, then checks that all it needs is in packs that are not condemned.
- A collection condemns packs, then reads the manifests, and copies out what they need before it deletes.

Everything here blocks, except `jobs`.

    jobs, worker                 the daemon's side of a job, and the process that does it
    save, fetch, gc, verify      the jobs
    store, location              an archive as a whole, and its address
    bucket, s3, aws              where objects are kept: a folder or S3
    chunk_store, index           one project's chunks, and this host's cache of where each is
    manifests, listing           what a checkpoint is made of
    chunked                      the files that are chunks on this host's disk too
    export                       the single-file format, which needs no archive
"""
