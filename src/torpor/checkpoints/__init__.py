"""The bytes of checkpoints, and of what they need in order to run again.

local, manifest    checkpoints on this host's disk, and the manifest in each
artifacts          the images and programs that checkpoints run on
segments/          background saves of a sandbox's files
archive/           the archive tier, and the export format
"""
