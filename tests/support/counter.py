"""A program whose state exists only in its memory."""

PROGRAM = """
import os, sys
count, token = 0, os.urandom(8).hex()
for line in sys.stdin:
    count += int(line)
    print(count, os.getpid(), token, flush=True)
"""
_IN_SHELL = """
count=0 token=$(head -c 8 /dev/urandom | md5sum | head -c 16)
while read amount; do echo $((count += amount)) $$ $token; done
"""


def start_counter(sandbox, name="counter", *, python=True):
    sandbox.spawn(["python3", "-c", PROGRAM] if python else ["sh", "-c", _IN_SHELL], name=name)
    return add(sandbox, 0, name)


def add(sandbox, amount, name="counter"):
    """Returns the count, and who the program is: its pid and a token that it drew when it started."""
    process = sandbox.process(name)
    process.write(f"{amount}\n")
    line = b""
    for chunk in process.output(process.last_info.output_end):
        line += chunk.data
        if line.endswith(b"\n"):
            count, pid, token = line.decode().split()
            return int(count), (int(pid), token)
    raise AssertionError(f"the counter ended: {line!r}")
