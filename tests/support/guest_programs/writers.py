"""Runs in a guest. `writers.py run` writes without a break, and `writers.py check` finds the files sound.

Beside the writers are calls that block. Whatever one of them notices goes to the file `noticed`.
"""

import ctypes
import itertools
import json
import mmap
import os
import select
import signal
import socket
import sqlite3
import struct
import sys
import threading
import time

PAGES, ACCOUNTS, END = 1024, 2000, time.monotonic() + 280


def rounds():
    return itertools.takewhile(lambda _: time.monotonic() < END, itertools.count(1))


def notice(what):
    with open("noticed", "a") as file:
        print(what, file=file)


def transfer():
    database = sqlite3.connect("bank.db")
    database.execute("pragma journal_mode = wal")
    with database:
        database.execute("create table accounts (id integer primary key, balance, filler)")
        database.executemany("insert into accounts values (?, 0, randomblob(1000))", zip(range(ACCOUNTS)))
    for n in rounds():
        with database:
            for account, amount in ((n * 7 % ACCOUNTS, n), (n * 11 % ACCOUNTS, -n)):
                change = "update accounts set balance = balance + ?, filler = randomblob(1000) where id = ?"
                database.execute(change, (amount, account))


def log():
    """Each number goes to the first file, and then to the second."""
    with open("a.log", "ab", 0) as first, open("z.log", "ab", 0) as second:
        for n in rounds():
            first.write(b"%09d\n" % n)
            second.write(b"%09d\n" % n)


def paint():
    """Each number goes to every page in turn, through a mapping whose descriptor is closed."""
    with open("pages", "w+b") as file:
        file.truncate(PAGES * 4096)
        pages = memoryview(mmap.mmap(file.fileno(), 0)).cast("Q")
    for n in rounds():
        for page in range(PAGES):
            pages[page * 512] = n


def block():
    """Through ctypes, since Python itself would try again in silence."""
    libc, listener, poller = ctypes.CDLL(None, use_errno=True), socket.create_server(("", 0)), select.epoll()
    quiet, _other = socket.socketpair()
    calls = {
        "accept": lambda: libc.accept(listener.fileno(), None, None),
        "recv": lambda: libc.recv(quiet.fileno(), ctypes.create_string_buffer(1), 1, 0),
        "epoll_wait": lambda: libc.epoll_wait(poller.fileno(), ctypes.create_string_buffer(64), 1, -1),
    }
    for name, call in calls.items():
        threading.Thread(
            target=lambda n=name, c=call: notice((n, c(), ctypes.get_errno())), daemon=True
        ).start()
    log()  # in the same process, so that stopping only the writers would not do


def run():
    for number in (signal.SIGCONT, signal.SIGCHLD):
        signal.signal(number, lambda number, _: notice(signal.Signals(number).name))
    for work in (transfer, paint, block):
        if not os.fork():
            work()
            os._exit(0)
    notice(os.waitpid(-1, os.WUNTRACED))


def check():
    database = sqlite3.connect("bank.db")
    with open("pages", "rb") as file:
        numbers = [number for (number,) in struct.iter_unpack("Q4088x", file.read())]
    lines = [os.path.getsize(name) / 10 for name in ("a.log", "z.log")]
    with open("a.log", "rb") as file:
        counted = all(int(line) == n for n, line in enumerate(file, 1))
    found = {
        "integrity": database.execute("pragma integrity_check").fetchall(),
        "accounts": database.execute(
            "select count(*), sum(balance), max(balance) > 0 from accounts"
        ).fetchone(),
        "pages": numbers == sorted(numbers, reverse=True) and 0 < numbers[-1] >= numbers[0] - 1,
        "logs": counted and 0 < lines[1] <= lines[0] <= lines[1] + 1,
    }
    print(json.dumps(found))


if __name__ == "__main__":
    {"run": run, "check": check}[sys.argv[1]]()
