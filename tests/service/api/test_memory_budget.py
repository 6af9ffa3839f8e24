import random

import anyio
import pytest

from hsgdet.service.api.memory_budget import MemoryBudget
from hsgdet.service.ipc.shared_memory import SharedMemory


class Holders:
    """Tasks that each hold a reservation until they are cancelled."""

    def __init__(self, tasks, limit_bytes):
        self.granted, self.scopes = {}, {}
        self._tasks, self._budget = tasks, MemoryBudget(limit_bytes, 16, SharedMemory())

    async def start(self, name, byte_count):
        self._tasks.start_soon(self._hold, name, byte_count)
        await self._run_ready_tasks()

    async def stop(self, name):
        self.scopes.pop(name).cancel()
        self.granted.pop(name, None)
        await self._run_ready_tasks()

    async def _run_ready_tasks(self):
        for _ in range(10):
            await anyio.sleep(0)

    async def _hold(self, name, byte_count):
        self.scopes[name] = anyio.CancelScope()
        with self.scopes[name]:
            async with self._budget.reserve(byte_count):
                self.granted[name] = byte_count
                await anyio.sleep_forever()


def run_scenario(scenario):
    async def run():
        async with anyio.create_task_group() as tasks:
            await scenario(Holders(tasks, 100))
            tasks.cancel_scope.cancel()

    anyio.run(run)


def test_small_reservation_overtakes_a_large_one_only_if_it_cannot_delay_it():
    async def scenario(holders):
        for name, byte_count in {"first": 50, "large": 80, "small": 15, "late": 15}.items():
            await holders.start(name, byte_count)
        assert holders.granted.keys() == {"first", "small"}
        await holders.stop("first")
        assert holders.granted.keys() == {"large", "small"}

    run_scenario(scenario)


@pytest.mark.parametrize("seed", range(3))
def test_limit_holds_and_the_oldest_reservation_is_always_granted(seed):
    async def scenario(holders):
        rng = random.Random(seed)
        for name in range(200):
            await holders.start(name, rng.choice([1, 10, 30, 60, 100]))
            while len(holders.scopes) > rng.randint(1, 12):
                await holders.stop(rng.choice(list(holders.scopes)))
            assert sum(holders.granted.values()) <= 100
            assert min(holders.scopes) in holders.granted

    run_scenario(scenario)


def test_budget_is_shared_between_processes_and_freed_after_an_exit():
    memory = SharedMemory(3)
    main = MemoryBudget(100, 4, memory)
    first, second = (MemoryBudget(100, 4, SharedMemory(3, i, memory.descriptors)) for i in (1, 2))
    granted = anyio.Event()

    async def reserve_in_second_process():
        async with second.reserve(60):
            granted.set()

    async def run():
        async with first.reserve(60), anyio.create_task_group() as tasks:
            tasks.start_soon(reserve_in_second_process)
            await anyio.sleep(0.05)
            assert not granted.is_set()
            main.release_process(1)
            with anyio.fail_after(60):
                await granted.wait()

    anyio.run(run)
