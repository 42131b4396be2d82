"""What differs between Debian's gVisor and a recent one. Each test expects one outcome from each."""

from support import gvisor
from support.programs import shell, survivors

# Perl does not retry an interrupted call.
SERVER = """use IO::Socket::INET; $| = 1;
my $server = IO::Socket::INET->new(LocalAddr => "127.0.0.1:7000", Listen => 5) or die;
print "listening\\n";
while (my $client = $server->accept) { print $client "hello\\n"; close $client }
print "ended: $!\\n";
"""


def test_a_blocked_accept_goes_on_after_a_save(sandbox):
    server = sandbox.spawn(["perl", "-e", SERVER], name="server")
    next(server.output())
    shell(sandbox, "until grep -q '^State:.S' /proc/$(pgrep -x perl)/status; do sleep 0.05; done")
    for each in survivors(sandbox).values():
        if gvisor.is_recent():
            assert shell(each, "bash -c 'cat < /dev/tcp/127.0.0.1/7000'") == "hello"
        else:
            assert "Interrupted system call" in each.process("server").wait(60).stdout
            assert "EINTR" in each.info().warning


def test_setuid(sandbox):
    shell(sandbox, "cp /usr/bin/id /usr/local/bin/mine && chmod 4755 /usr/local/bin/mine", user="root")
    for each in survivors(sandbox).values():
        assert shell(each, "mine -u") == ("0" if gvisor.is_recent() else "1000")
