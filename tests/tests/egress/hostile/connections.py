"""Run in a test's guest: opens 600 connections, says how many were greeted, and holds those."""

import contextlib
import socket
import sys
import time

held = []
for _ in range(600):
    with contextlib.suppress(ConnectionError):
        connection = socket.create_connection((sys.argv[1], int(sys.argv[2])))
        if connection.recv(1):
            held.append(connection)
print(len(held), flush=True)
time.sleep(300)
