"""Keeps Python warm, runs the tests on request, and remembers every run in memory alone.

A request is a line that names the run. The reply has a line `PASSED NAME` for each run so far.
"""

import socket
import sys
import unittest


def passing_tests() -> int:
    for module in ("bill", "test_bill"):
        sys.modules.pop(module, None)
    result = unittest.TestResult()
    unittest.TestLoader().loadTestsFromName("test_bill").run(result)
    return result.testsRun - len(result.failures) - len(result.errors)


history: list[bytes] = []
with socket.create_server(("127.0.0.1", 7000)) as server:
    print("listening", flush=True)
    while True:
        connection, _ = server.accept()
        with connection, connection.makefile("rb") as lines:
            name = lines.readline()
            history.append(b"%d %s" % (passing_tests(), name))
            connection.sendall(b"".join(history))
