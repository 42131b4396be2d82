"""What ends a whole guest refuses to run anywhere but as its first process."""

import signal
from unittest import mock

import pytest

from torpor.guest import quiesce
from torpor.guest.machine import steward


def test_no_other_process_powers_off():
    with mock.patch.multiple(steward, _serve=mock.DEFAULT, _libc=mock.DEFAULT) as parts:
        with pytest.raises(RuntimeError, match="first process"):
            steward.main()
        assert not parts["_serve"].called and not parts["_libc"].reboot.called


def test_no_other_process_signals_all():
    with mock.patch("os.kill") as kill:
        with pytest.raises(RuntimeError, match="first process"):
            quiesce.send_as_init(-1, signal.SIGCONT)
        assert not kill.called
