"""Push plus pull of a million float32, beside the same calls with ``list<double>``. Needs Thrift's compiler."""

import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib import import_module
from multiprocessing import Process
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks import services
from benchmarks.page import duration, publish, table
from lambdaml import ParameterClient
from lambdaml.rpc.wire import protocol_over

SIZE, REPEATS = 1_000_000, 21


class ListModel:
    model = np.zeros(SIZE, np.float32)

    def push_gradient(self, gradient: list[float], lr: float) -> None:
        self.model = self.model - lr * np.array(gradient, np.float32)

    def pull(self) -> list[float]:
        return self.model.tolist()


def serve_lists(listener: socket.socket, generated: str) -> None:
    sys.path.insert(0, generated)
    processor, protocol = import_module("lists.Lists").Processor(ListModel()), protocol_over(listener.accept()[0])
    with suppress(Exception):  # the client hangs up
        while True:
            processor.process(protocol, protocol)


def main() -> None:
    gradient = np.random.default_rng(0).random(SIZE, np.float32)
    with tempfile.TemporaryDirectory() as generated, socket.create_server(("127.0.0.1", 0)) as listener:
        subprocess.run(
            ["thrift", "--gen", "py", "-out", generated, Path(__file__).with_name("lists.thrift")], check=True
        )
        sys.path.insert(0, generated)
        Process(target=serve_lists, args=(listener, generated), daemon=True).start()
        peer = import_module("lists.Lists").Client(protocol_over(socket.create_connection(listener.getsockname())))
        with services.cache("thrift") as url, ParameterClient(url, job="bench") as client:
            client.register("w", np.zeros(SIZE, np.float32))
            ours, lists = [], []
            for _ in range(REPEATS):
                started = time.perf_counter()
                client.push_gradient("w", gradient, 0.5)
                model = client.pull("w")
                middle = time.perf_counter()
                peer.push_gradient(gradient.tolist(), 0.5)
                same = np.array(peer.pull(), np.float32)
                ours.append(middle - started)
                lists.append(time.perf_counter() - middle)
    np.testing.assert_array_equal(model, same)
    rows = [("`binary`", duration(median(ours))), ("`list<double>`", duration(median(lists)))]
    publish("parameter_server", table(("tensor sent as", "time"), rows))


if __name__ == "__main__":
    main()
