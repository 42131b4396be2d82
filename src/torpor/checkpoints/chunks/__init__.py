"""Files as deduplicated, compressed chunks: the one form in which every tier stores a checkpoint.

On this host's disk, a chunked file `NAME` is these entries of its checkpoint's folder:

    NAME.recipe     its chunks, in order
    NAME.ID.pack    chunks, in the archive's format. A later checkpoint takes hard links to the packs it uses.
    NAME            a flat copy for a runtime to read. It is only a cache: never flushed, and often absent.

So each folder is whole by itself, and the file system counts the references. Everything here blocks.

    chunker, codec, packs    cutting, encoding, and the pack format
    recipes                  the list of a file's chunks
    reading, writing         a chunked file on this host's disk
    flat                     making and checking its flat copy
    parallel                 threads
"""
