"""PyTorch's TCPStore as the other end of `probe store-server` and `probe store-client`.

usage: torch_store.py client PORT | server libuv|classic
"""

import json
import sys
import threading
from datetime import timedelta

from torch.distributed import DistStoreError, TCPStore

TIMEOUT = timedelta(seconds=120)
LARGE = 3_000_000


def client(port: int) -> None:
    store = TCPStore("127.0.0.1", port, is_master=False, timeout=TIMEOUT)
    assert store.get("from-rust") == b"\x00\xff"
    store.set("text", "a")
    store.append("text", "b")
    assert store.compare_set("text", "other", "c") == b"ab"
    assert store.compare_set("text", "ab", "c") == b"c"
    assert store.compare_set("absent", "x", "y") == b"x"
    assert store.compare_set("new", "", "y") == b"y"
    assert (store.add("counter", 5), store.add("counter", -7)) == (5, -2)
    assert store.get("counter") == b"-2"
    store.multi_set(["empty", "large"], ["", "x" * LARGE])
    assert store.multi_get(["empty", "large"]) == [b"", b"x" * LARGE]
    assert store.check(["empty", "large"])
    assert not store.check(["empty", "absent"])
    count = store.num_keys()
    assert (store.delete_key("new"), store.delete_key("new")) == (True, False)
    assert store.num_keys() == count - 1
    assert sorted(store.list_keys()) == ["counter", "empty", "from-rust", "large", "text"]

    try:
        store.wait(["absent"], timedelta(milliseconds=100))
    except DistStoreError:
        pass
    else:
        raise AssertionError("a wait for an absent key returned")

    other = TCPStore("127.0.0.1", port, is_master=False, timeout=TIMEOUT)
    threading.Timer(0.2, other.set, ["late", "here"]).start()
    assert store.get("late") == b"here"
    threading.Timer(0.2, other.queue_push, ["queue", "first"]).start()
    assert store.queue_pop("queue") == b"first"
    assert store.queue_len("queue") == 0


def server(use_libuv: bool) -> None:
    store = TCPStore(
        "127.0.0.1", 0, is_master=True, timeout=TIMEOUT, wait_for_workers=False, use_libuv=use_libuv
    )
    print(json.dumps({"port": store.port}), flush=True)
    store.wait(["asked"])
    assert store.get("text") == b"c"
    assert store.get("large") == b"x" * LARGE
    assert store.add("counter", 1) == -1
    store.set("answer", "from-torch")
    # Serve until the client is known to have left.
    sys.stdin.readline()


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["client", port]:
            client(int(port))
        case ["server", backend]:
            server(use_libuv=backend == "libuv")
        case _:
            sys.exit(__doc__)
