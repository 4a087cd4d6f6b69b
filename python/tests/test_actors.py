import asyncio
import os
import threading
from pathlib import Path

import pytest

import stayput
from stayput import exceptions, get, remote
from stayput.util import ActorPool
from stayput.util.queue import Empty, Full, Queue

pytestmark = pytest.mark.usefixtures("job")


@remote
class Counter:
    def __init__(self, start=0):
        self.count = start

    def add(self, amount=1):
        self.count += amount
        return self.count

    def pid(self):
        return os.getpid()

    def exit(self):
        stayput.actor.exit_actor()


@remote
class Gate:
    def __init__(self):
        self.opened, self.waiting = asyncio.Event(), 0

    async def wait(self):
        self.waiting += 1
        try:
            await self.opened.wait()
        finally:
            self.waiting -= 1

    def open(self):
        self.opened.set()

    def count(self):
        return self.waiting

    async def numbers(self, count):
        for number in range(count):
            yield number


def test_calls_run_in_order_also_those_made_before_the_start():
    counter = Counter.remote(start=stayput.put(10))
    assert get([counter.add.remote() for _ in range(2000)]) == list(range(11, 2011))


def test_an_actor_ends_with_its_last_handle(until):
    counter = Counter.remote()
    pid = get(counter.pid.remote())
    held = stayput.put([counter])
    del counter
    assert get(get(held)[0].add.remote()) == 1
    del held
    until(lambda: not Path(f"/proc/{pid}").exists())


def test_a_spawn_does_not_wait_for_the_constructor():
    @remote
    class Late:
        def __init__(self, gate):
            get(gate.wait.remote())

    gate = Gate.remote()
    ready = Late.remote(gate).__ray_ready__.remote()
    gate.open.remote()
    assert get(ready)


def test_a_failed_constructor_fails_the_calls():
    @remote
    class Broken:
        def __init__(self):
            raise KeyError("the cause")

    with pytest.raises(exceptions.ActorDiedError, match="the cause"):
        get(Broken.remote().__ray_ready__.remote())


def test_an_actor_that_asks_only_for_memory_takes_no_cpu():
    context = stayput.get_runtime_context
    counter = Counter.options(memory=1000).remote()
    taken = counter.__ray_call__.remote(lambda _: context().get_assigned_resources())
    assert get(taken) == {"memory": 1000}


def test_names():
    counter = Counter.options(name="one").remote(5)
    assert get(stayput.get_actor("one").add.remote()) == 6
    assert Counter.options(name="one", get_if_exists=True).remote() == counter
    with pytest.raises(ValueError, match="one"):
        Counter.options(name="one").remote()
    with pytest.raises(ValueError, match="elsewhere"):
        stayput.get_actor("one", namespace="elsewhere")


def test_the_names_of_live_actors_are_listed(until):
    listed = stayput.util.list_named_actors
    here = Counter.options(name="here").remote()
    there = Counter.options(name="there", namespace="other").remote()
    group = stayput.util.placement_group([{"CPU": 0.1}], name="no actor")
    until(lambda: listed() == ["here"])
    assert sorted(listed(all_namespaces=True), key=lambda it: it["name"]) == [
        {"name": "here", "namespace": "tests"},
        {"name": "there", "namespace": "other"},
    ]
    stayput.util.remove_placement_group(group)
    stayput.kill(here)
    stayput.kill(there)
    until(lambda: not listed(all_namespaces=True))


def test_restarts_are_counted():
    counter = Counter.options(max_restarts=1, max_task_retries=1).remote(5)
    assert get(counter.add.remote()) == 6
    stayput.kill(counter, no_restart=False)
    assert get(counter.add.remote()) == 6
    context = stayput.get_runtime_context
    assert get(
        counter.__ray_call__.remote(lambda _: context().was_current_actor_reconstructed)
    )
    stayput.kill(counter, no_restart=False)
    with pytest.raises(exceptions.ActorDiedError):
        get(counter.add.remote())


def test_an_actor_that_exits_keeps_its_values_and_is_not_restarted():
    counter = Counter.options(max_restarts=-1, max_task_retries=-1).remote()
    large = counter.__ray_call__.remote(lambda _: bytes(10 << 20))
    for ref in (counter.exit.remote(), counter.add.remote()):
        with pytest.raises(exceptions.ActorDiedError):
            get(ref)
    assert len(get(large)) == 10 << 20


def test_an_actor_exits_from_a_coroutine_that_no_call_awaits(until):
    @remote
    class Leaving:
        async def leave(self):
            stayput.actor.exit_actor()

        async def leave_when_open(self, gate):
            async def later():
                await gate.wait.remote()
                await self.leave()

            self.later = asyncio.create_task(later())
            return os.getpid()

    gate, leaving = Gate.remote(), Leaving.remote()
    pid = get(leaving.leave_when_open.remote(gate))
    gate.open.remote()
    until(lambda: not Path(f"/proc/{pid}").exists())


def test_async_calls_overlap_and_can_be_cancelled(until):
    gate = Gate.remote()
    first, second = gate.wait.remote(), gate.wait.remote()
    until(lambda: get(gate.count.remote()) == 2)
    stayput.cancel(first)
    until(lambda: get(gate.count.remote()) == 1)

    async def finish():
        await gate.open.remote()
        await second
        return [await ref async for ref in gate.numbers.remote(3)]

    assert asyncio.run(finish()) == [0, 1, 2]


@remote
class Log:
    def __init__(self):
        self.items = []

    def add(self, item):
        self.items.append(item)
        return self.items


@remote
class AsyncLog(Log.__ray_actor_class__):
    async def nothing(self):
        pass


@pytest.mark.parametrize(
    ("log", "is_overtaken"),
    [
        (Log, False),
        (Log.options(max_concurrency=2), True),
        (Log.options(allow_out_of_order_execution=True), True),
        (AsyncLog, True),
    ],
)
def test_a_call_that_waits_for_a_ref_holds_up_only_an_ordered_actor(log, is_overtaken):
    gate, log = Gate.remote(), log.remote()
    late, prompt = log.add.remote(gate.wait.remote()), log.add.remote(1)
    if is_overtaken:
        assert get(prompt, timeout=60) == [1]
    gate.open.remote()
    assert get(late) == ([1, None] if is_overtaken else [None])


def test_an_async_actor_starts_calls_with_finished_arguments_in_order():
    log, large = AsyncLog.remote(), bytes(1 << 20)
    log.add.remote(large)
    log.add.remote(stayput.put(large))
    assert get(log.add.remote(b"last")) == [large, large, b"last"]


def test_a_concurrent_actor_cannot_be_ordered():
    with pytest.raises(ValueError, match="in any order"):
        AsyncLog.options(allow_out_of_order_execution=False).remote()


@pytest.mark.parametrize("retries", [0, 1])
def test_a_call_is_not_cancelled_by_force(until, retries):
    gate = Gate.options(max_task_retries=retries).remote()
    get(gate.count.remote())
    waiting = gate.wait.remote()
    until(lambda: get(gate.count.remote()) == 1)
    with pytest.raises(ValueError, match="force=True is not supported"):
        stayput.cancel(waiting, force=True)
    assert get(gate.count.remote()) == 1


def test_a_plain_method_can_ask_whether_it_is_cancelled(tmp_path, until):
    @remote
    class Spinner:
        def spin(self):
            (tmp_path / "started").touch()
            until(stayput.get_runtime_context().is_canceled)
            self.has_noticed = True

    spinner = Spinner.remote()
    spinning = spinner.spin.remote()
    until((tmp_path / "started").exists)
    stayput.cancel(spinning)
    with pytest.raises(exceptions.TaskCancelledError) as raised:
        get(spinning)
    assert isinstance(raised.value, exceptions.RayTaskError)
    assert get(spinner.__ray_call__.remote(lambda it: it.has_noticed))


def test_a_call_past_max_pending_calls_raises_where_it_is_made():
    gate = Gate.options(max_pending_calls=2).remote()
    calls = [gate.wait.remote(), gate.wait.remote()]
    with pytest.raises(exceptions.PendingCallsLimitExceeded):
        gate.wait.remote()
    gate.open.remote()
    get(calls)
    get(gate.wait.remote())


def test_an_attribute_does_not_hide_a_method():
    @remote
    class Flag:
        def __init__(self):
            self.is_set = True

        def is_set(self):
            return self.is_set

    assert get(Flag.remote().is_set.remote()) is True


def test_threads_and_groups_run_at_once():
    @remote(max_concurrency=2, concurrency_groups={"other": 2})
    class Meeting:
        def __init__(self):
            self.barrier = threading.Barrier(4)

        def meet(self):
            return self.barrier.wait(60)

        @stayput.method(concurrency_group="other")
        def also_meet(self):
            return self.meet()

    it = Meeting.remote()
    moved = it.meet.options(concurrency_group="other")
    calls = [it.meet.remote(), it.meet.remote(), it.also_meet.remote(), moved.remote()]
    assert sorted(get(calls)) == [0, 1, 2, 3]


def test_a_pool_gives_results_in_order():
    pool = ActorPool([Counter.remote(), Counter.remote()])

    def double(actor, value):
        return actor.__ray_call__.remote(lambda _: value * 2)

    assert list(pool.map(double, range(7))) == list(range(0, 14, 2))
    assert sorted(pool.map_unordered(double, range(3))) == [0, 2, 4]


def test_a_queue_has_its_bounds():
    queue = Queue(maxsize=2)
    queue.put_nowait_batch([1, 2])
    with pytest.raises(Full):
        queue.put(3, timeout=0.01)
    assert get(remote(lambda: [queue.get(), queue.get()]).remote()) == [1, 2]
    with pytest.raises(Empty):
        queue.get_nowait()


def test_a_placement_group_holds_its_resources_until_it_is_removed(until):
    group = stayput.util.placement_group([{"CPU": 1, "disk": 1}])
    assert get(group.ready()) == group
    assert "disk" not in stayput.available_resources()
    inside = stayput.util.scheduling_strategies.PlacementGroupSchedulingStrategy(
        group, 0
    )
    where = remote(resources={"disk": 1})(stayput.util.get_current_placement_group)
    assert get(where.options(scheduling_strategy=inside).remote()) == group
    assert stayput.util.placement_group_table(group)["state"] == "CREATED"
    stayput.util.remove_placement_group(group)
    until(lambda: stayput.available_resources().get("disk") == 1)
    assert not stayput.util.placement_group([{"disk": 2}]).wait()


def test_a_workers_orders_do_not_reach_its_subprocesses():
    names = get(Counter.remote().__ray_call__.remote(lambda _: list(os.environ)))
    assert not [name for name in names if name.startswith("_STAYPUT")]


def test_placement_groups_share_a_process_and_are_removed_one_by_one(until):
    make, remove = stayput.util.placement_group, stayput.util.remove_placement_group
    table = stayput.util.placement_group_table
    until(lambda: stayput.available_resources().get("disk") == 1)
    first = make([{"disk": 1}])
    assert first.wait()
    withdrawn, last = make([{"disk": 1}]), make([{"disk": 1}])
    assert first._holder == last._holder
    never = withdrawn.ready()
    assert not last.wait(0.05)
    remove(withdrawn)
    with pytest.raises(exceptions.TaskPlacementGroupRemoved, match="has been removed"):
        get(never)
    states = [table(it)["state"] for it in (first, withdrawn, last)]
    assert states == ["CREATED", "REMOVED", "PENDING"]
    remove(first)
    assert last.wait()
    remove(last)

    named = make([{"disk": 1}], name="disks")
    assert stayput.util.get_placement_group("disks") == named and named.wait()
    remove(named)
    until(lambda: stayput.available_resources().get("disk") == 1)


@pytest.mark.parametrize("name", ["", "doomed"])
def test_a_removed_placement_group_takes_its_actors_along(name):
    make, remove = stayput.util.placement_group, stayput.util.remove_placement_group
    group, other = make([{"disk": 1}], name=name), make([{"CPU": 0.1}])
    user = Counter.options(num_cpus=0, resources={"disk": 1}, max_restarts=-1)
    inside = user.options(placement_group=group).remote()
    assert get(inside.add.remote()) == 1
    waiting = user.options(placement_group=group).remote()
    bystander = Counter.options(num_cpus=0.1, placement_group=other).remote()
    following = make([{"disk": 1}])
    remove(group)
    assert following.wait()
    for actor in (inside, waiting):
        with pytest.raises(exceptions.ActorDiedError, match="group was removed"):
            get(actor.add.remote())
    assert get(bystander.add.remote()) == 1
    remove(following)
    remove(other)


def test_a_child_is_captured_by_a_placement_group_unless_it_asks_for_none():
    group = stayput.util.placement_group([{"CPU": 1}])
    where = remote(stayput.util.get_current_placement_group)

    @remote(placement_group=group, placement_group_capture_child_tasks=True)
    def parent():
        return get([where.remote(), where.options(placement_group=None).remote()])

    assert get(parent.remote()) == [group, None]
    stayput.util.remove_placement_group(group)
