"""On PYTHONPATH, this keeps a Python program on loopback, and notes each other host that it asks for."""

import os
import re
import sys


def _refuse_others(event, arguments):
    if event == "socket.connect" and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    else:
        return
    if host and not re.fullmatch(r"127(\.\d+){3}|::1|localhost", os.fsdecode(host)):
        with open(os.environ["DIALLED"], "a") as file:
            print(host, file=file)
        raise OSError(f"the tests reach only loopback, and not {host}")


sys.addaudithook(_refuse_others)
