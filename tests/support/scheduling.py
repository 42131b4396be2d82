"""How the tests are shared out among xdist's workers."""

from xdist.scheduler import LoadFileScheduling

# Each worker that ran a file of these would start the folder's machines for itself. They take minutes, so
# they begin first, and the run does not end with one worker still on them.
_WHOLE_FOLDERS = ("tests/host/", "tests/fleet/", "tests/microvm/")


class ByFileOrFolder(LoadFileScheduling):
    """`--dist loadfile`, except that a folder with a costly fixture goes to one worker."""

    def _split_scope(self, nodeid):
        return next(filter(nodeid.startswith, _WHOLE_FOLDERS), None) or super()._split_scope(nodeid)

    def _assign_work_unit(self, node):
        if first := next(filter(self.workqueue.__contains__, _WHOLE_FOLDERS), None):
            self.workqueue.move_to_end(first, last=False)
        super()._assign_work_unit(node)
