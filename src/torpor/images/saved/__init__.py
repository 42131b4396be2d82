"""A sandbox's own files as a layer that its next guest mounts, so that it need not unpack them.

gVisor mounts one EROFS file, its root. So a layer is made to lie over the image's file: it adds blocks after
the image's, and makes the image's empty folder `/.torpor/root` lead to them. That leaves the image's
superblock as it is, which lets the image's booted checkpoint be restored on it. Everything here blocks.

    changes    reads the tar of all that a guest has changed
    folding    adds those changes to the tree of the layer that the guest ran on
    layout     places a tree in the file, and reads it back
"""
