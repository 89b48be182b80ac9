"""Stands in for a command that the fork server runs: lends it the standard streams, and ends as it ends.

Usage: python fork_client.py SOCKET PID_PIPE COMMAND...
"""

import json
import os
import signal
import socket
import sys


def main():
    address, pid_pipe, *command = sys.argv[1:]
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(address)
    socket.send_fds(connection, [b"\0"], [0, 1, 2])
    request = {"command": command, "environment": dict(os.environ), "folder": os.getcwd()}
    connection.sendall(json.dumps(request).encode() + b"\n")

    replies = connection.makefile("rb")
    with open(int(pid_pipe), "wb") as pipe:
        pipe.write(replies.readline())
    status = int(replies.readline())
    if status < 0:
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    sys.exit(status)


if __name__ == "__main__":
    main()
