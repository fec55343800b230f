"""Whether this node gets through to its peers on NCCL's random ports, and what time it has."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor
from typing import TypedDict

# In the range that NCCL draws from. A refusal shows as much as an answer would.
_PORT = 60997
_TIMEOUT_SECONDS = 3


class Reach(TypedDict):
    unreached: dict[str, str]  # why, by the peer's name
    began: float
    ended: float


def reach(peers: dict[str, str]) -> Reach:
    began = time.time()
    with ThreadPoolExecutor(64) as pool:
        problems = dict(zip(peers, pool.map(_knock, peers.values()), strict=True))
    unreached = {name: why for name, why in problems.items() if why}
    return Reach(unreached=unreached, began=began, ended=time.time())


def _knock(address: str) -> str:
    try:
        socket.create_connection((address, _PORT), _TIMEOUT_SECONDS).close()
    except ConnectionRefusedError:
        pass
    except OSError as error:
        return f"{address}: {error.strerror or 'no answer'}"
    return ""
