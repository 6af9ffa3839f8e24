"""`InferenceClient` against `InferenceServer`s on threads, one for each device."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from types import SimpleNamespace
from unittest.mock import Mock, patch

import numpy as np
import pytest

from hsgdet.model.adapter.weights import Adapter
from hsgdet.model.errors import ModelError
from hsgdet.service.inference.batcher import Batcher
from hsgdet.service.inference.client import (
    InferenceClient,
    InferenceUnavailableError,
    open_device_table,
)
from hsgdet.service.inference.server import InferenceServer
from hsgdet.service.ipc.shared_memory import SharedMemory
from tests.support.doubles import BlockRuntime, make_tile

BATCH = make_tile(0)[None]


@pytest.fixture
def devices(files):
    memory, runtimes, on_failure = SharedMemory(3), [BlockRuntime(files) for _ in range(2)], Mock()
    table, client_ends = open_device_table(memory, len(runtimes)), []
    with ExitStack() as stack:
        for runtime, row in zip(runtimes, table, strict=True):
            batcher = stack.enter_context(closing(Batcher(runtime, 4, 0)))
            server = InferenceServer(batcher, row, on_failure)
            client_end, server_end = socket.socketpair()
            client_ends.append(stack.enter_context(client_end))
            threading.Thread(target=server.serve, args=[server_end], daemon=True).start()
        client = InferenceClient(server.info, client_ends, memory)
        yield SimpleNamespace(client=client, runtimes=runtimes, table=table, on_failure=on_failure)


def test_slices_go_to_each_ready_device_and_return_unchanged_outputs(devices, files):
    batch = np.stack([make_tile(seed)[::-1] for seed in range(4)])
    outputs = devices.client.run(batch)
    for actual, expected in zip(outputs, BlockRuntime(files).run(batch), strict=True):
        np.testing.assert_equal(actual._asdict(), expected._asdict())
    devices.table["is_ready"][0] = False
    devices.client.run(batch)
    assert [sum(runtime.batch_sizes) for runtime in devices.runtimes] == [2, 6]
    assert devices.client.slice_count == 8
    devices.table["is_ready"][1] = False
    with pytest.raises(InferenceUnavailableError):
        devices.client.run(batch)


def test_adapter_is_sent_once_to_each_device(devices):
    adapter = Adapter.from_tensors({"weight": np.ones((512, 512))}, [7])
    with (
        patch("hsgdet.service.inference.server.Adapter", wraps=Adapter) as decode,
        ThreadPoolExecutor(4) as pool,
    ):
        results = list(pool.map(lambda a: devices.client.with_adapter(a).run(BATCH), [adapter] * 4))
    assert [call.args for call in decode.call_args_list] == [(adapter.data,)] * 2
    assert [len(outputs.adapter_scores) for [outputs] in results] == [1] * 4
    assert devices.client.run(BATCH)[0].adapter_scores is None


def test_runtime_error_reaches_the_client_and_the_connection_stays_usable(devices):
    devices.table["is_ready"][1] = False
    with (
        patch.object(devices.runtimes[0], "run", side_effect=ModelError("out of memory")),
        pytest.raises(ModelError, match="out of memory"),
    ):
        devices.client.run(BATCH)
    assert len(devices.client.run(BATCH)[0].boxes) == 2
    assert devices.on_failure.call_count == 1
