"""Importing it stops a client from reaching any host but this one."""

import sys


def check(event, arguments):
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event == "socket.connect" and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if host not in ("127.0.0.1", b"127.0.0.1"):
        raise PermissionError(f"a test's client may not reach {host}")


sys.addaudithook(check)
