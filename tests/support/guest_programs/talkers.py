"""Two ends of one TCP connection that never rests, and that check every byte.

    talkers.py serve PORT
    talkers.py call HOST PORT

Each end sends numbered blocks as fast as the other takes them, so bytes are in flight at any moment. It keeps
the count of blocks that it has checked in /tmp/talk, or there says how the connection ended. It reads slowly
unless there is a file /tmp/hurry.
"""

import os
import socket
import sys
import threading
import time

BLOCK = 4000


def block(number):
    return b"%08d" % number * (BLOCK // 8)


def say(text):
    with open("/tmp/talk.new", "w") as file:
        file.write(text)
    os.rename("/tmp/talk.new", "/tmp/talk")


def send(connection):
    try:
        for number in range(10**8):
            connection.sendall(block(number))
    except OSError:
        pass


def talk(connection):
    threading.Thread(target=send, args=[connection], daemon=True).start()
    try:
        with connection.makefile("rb") as stream:
            for number in range(10**8):
                if (found := stream.read(BLOCK)) != block(number):
                    return say("wrong" if len(found) == BLOCK else "ended")
                if number % 10 == 0 and not (hurried := os.path.exists("/tmp/hurry")):
                    time.sleep(0.05)  # so the sender fills every buffer between them
                if number % (500 if hurried else 10) == 0:
                    say(str(number))
    except OSError:
        say("ended")


if sys.argv[1] == "serve":
    server = socket.create_server(("0.0.0.0", int(sys.argv[2])))
    print("listening", flush=True)
    while True:
        talk(server.accept()[0])
else:
    talk(socket.create_connection((sys.argv[2], int(sys.argv[3]))))
