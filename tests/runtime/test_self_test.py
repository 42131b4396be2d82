"""The self-test's checks can fail."""

import signal

from torpor.runtime.gvisor import self_test_programs

VZEROUPPER = bytes.fromhex("c5f877")  # what a signal frame that is too short amounts to


def test_the_check_of_vector_registers_sees_their_upper_halves(capsys):
    former = signal.getsignal(signal.SIGUSR1)
    try:
        self_test_programs.vectors()
        self_test_programs.vectors(VZEROUPPER)
    finally:
        signal.signal(signal.SIGUSR1, former)
    assert capsys.readouterr().out.split() == ["kept", "corrupted"]
