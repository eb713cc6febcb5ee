"""Runs in openpi-client's own environment: sends stored requests to a server, and checks every reply."""

import argparse
import json
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from openpi_client.websocket_client_policy import WebsocketClientPolicy

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("url")
parser.add_argument("file", help="an .npz of histories, and the `actions` that each gives with its row as the seed")
parser.add_argument("--clients", type=int, default=1)
parser.add_argument("--requests", type=int, default=1000, help="in all")
parser.add_argument("--api-key")
options = parser.parse_args()
histories = dict(np.load(options.file))
expected = histories.pop("actions")


def ask(client_number: int) -> list[tuple[float, bool]]:
    client, outcomes = WebsocketClientPolicy(options.url, api_key=options.api_key), []
    for number in range(client_number, options.requests, options.clients):
        row = number % len(expected)
        request = {name: values[row] for name, values in histories.items()} | {"_seed": row, "prompt": "unused"}
        began = time.perf_counter()
        actions = client.infer(request)["actions"]
        outcomes.append((time.perf_counter() - began, np.allclose(actions, expected[row], atol=0.01)))
    return outcomes


with ThreadPoolExecutor(options.clients) as pool:
    seconds, right = zip(*(each for part in pool.map(ask, range(options.clients)) for each in part), strict=True)
print(json.dumps({"median_ms": 1000 * statistics.median(seconds), "right": int(sum(right)), "numpy": np.__version__}))
