"""What the self-test runs inside a guest: `python3 -c TEXT_OF_THIS_FILE FUNCTION`."""

import ctypes
import errno
import mmap
import os
import signal
import socket
import sys

PORT = 7000


def serve() -> None:
    """Answer each connection with the count of connections, and of the times that `accept` failed."""
    libc, answered, interrupted = ctypes.CDLL(None, use_errno=True), 0, 0
    with socket.create_server(("127.0.0.1", PORT)) as listener:
        print("listening", flush=True)
        while True:
            if (connection := libc.accept(listener.fileno(), None, None)) >= 0:  # Python's own would retry
                answered += 1
                os.write(connection, b"%d %d" % (answered, interrupted))
                os.close(connection)
            elif ctypes.get_errno() == errno.EINTR:
                interrupted += 1
            else:
                return


def ask() -> None:
    """Print what the server says, and then the daemon's gateway, which takes every other address."""
    for address in (("127.0.0.1", PORT), ("192.0.2.1", 80)):
        with socket.create_connection(address) as connection:
            print(connection.recv(100).decode())


def vectors(meanwhile: bytes = b"") -> None:
    """Print whether the AVX registers keep their values across a signal. `meanwhile` is more machine code."""
    with open("/proc/cpuinfo") as file:
        if "avx" not in file.read().split():
            return print("kept")

    def move_all(opcode: int, base: int) -> bytes:  # vmovdqu, between each of ymm0 to ymm15 and memory
        heads = ((0xC5, 0x7E if n > 7 else 0xFE, opcode, 0x80 | n % 8 << 3 | base) for n in range(16))
        return b"".join(bytes(head) + (32 * n).to_bytes(4, "little") for n, head in enumerate(heads))

    # f(before, after, pid, signal): load from rdi, keep rsi in r8, call kill(rdx, rcx), and store to rsi.
    kill = bytes.fromhex("4989f0 4889d7 4889ce b83e000000 0f05 4c89c6")
    page = mmap.mmap(-1, mmap.PAGESIZE, prot=mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
    page.write(move_all(0x6F, 7) + kill + meanwhile + move_all(0x7F, 6) + bytes.fromhex("c5f877 c3"))
    kind = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_long, ctypes.c_long)
    function = kind(ctypes.addressof(ctypes.c_char.from_buffer(page)))
    signal.signal(signal.SIGUSR1, lambda *_: None)
    for _ in range(50):
        function(
            before := os.urandom(512), after := ctypes.create_string_buffer(512), os.getpid(), signal.SIGUSR1
        )
        if after.raw != before:
            return print("corrupted")
    print("kept")


if __name__ == "__main__":
    globals()[sys.argv[1]]()
