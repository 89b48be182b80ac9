"""Jobs for a `WorkerProcess` under test. Its helper imports this module, so it imports little."""

import ctypes
import os
import socket
import time


def set_up():
    """Return the function for jobs that are a function followed by its arguments."""
    return lambda job: job[0](*job[1:])


def spin():
    while True:
        pass


def segfault():
    os.write(2, b"last words\n")
    ctypes.string_at(0)


def meet(path):
    """Tell the test at a Unix socket this process's id, and return the byte with which it answers."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(path)
        connection.sendall(b"%d\n" % os.getpid())
        return connection.recv(1)


def hold(size):
    held = b"x" * size
    time.sleep(600)
    return len(held)
