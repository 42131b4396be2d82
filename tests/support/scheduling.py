"""How the tests are shared out among xdist's workers."""

from xdist.scheduler import LoadFileScheduling

# Each worker that ran a file of these would start the folder's fleet, or boot its microVM, for itself.
_WHOLE_FOLDERS = ("tests/fleet/", "tests/microvm/")


class ByFileOrFolder(LoadFileScheduling):
    """`--dist loadfile`, except that a folder with a costly fixture goes to one worker."""

    def _split_scope(self, nodeid):
        return next(filter(nodeid.startswith, _WHOLE_FOLDERS), None) or super()._split_scope(nodeid)
