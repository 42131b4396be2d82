"""gVisor's runtime, `runsc`. A build is a folder: `runsc`, and beside it `gvisor-bin/` if it has one.

builds     what a build is and offers, and what is known against it
sources    gets one into the cache: from this host, from gVisor's releases, or from Debian
choice     decides which one new sandboxes get
"""
