"""The E2B Python SDK's side of coppice-bench, which runs this with a sandbox's id.

Each line of input is `OPERATION BYTES`. The answer is a line with the seconds that it took.
"""

import http.client
import os
import sys
import time
from collections.abc import Callable
from functools import cache
from urllib.parse import urlsplit

from e2b import Sandbox  # type: ignore[import-not-found, unused-ignore]

PATH = "/home/user/payload"
PORT = 8000


def main() -> None:
    # Without these the SDK would call E2B's cloud.
    for name in ("E2B_API_KEY", "E2B_API_URL", "E2B_SANDBOX_URL"):
        if not os.environ.get(name):
            sys.exit(f'{name} is not set; run `eval "$(coppice env)"` first')
    sandbox = Sandbox.connect(sys.argv[1])
    proxy = http.client.HTTPConnection(urlsplit(os.environ["E2B_SANDBOX_URL"]).netloc, timeout=120)
    payload = cache(os.urandom)

    def write(size: int) -> int:
        sandbox.files.write(PATH, payload(size))
        return size

    def fetch(size: int) -> int:
        proxy.request("GET", f"/zeros/{size}", headers={"Host": sandbox.get_host(PORT)})
        return len(proxy.getresponse().read())

    operations: dict[str, Callable[[int], int]] = {
        "exec": lambda _: len(sandbox.commands.run("true").stdout),
        "write": write,
        "read": lambda _: len(sandbox.files.read(PATH, format="bytes")),
        "fetch": fetch,
    }
    for line in sys.stdin:
        name, size = line.split()
        began = time.perf_counter()
        moved = operations[name](int(size))
        took = time.perf_counter() - began
        if moved != int(size):
            sys.exit(f"{name} moved {moved} bytes, not {size}")
        print(took, flush=True)


if __name__ == "__main__":
    main()
