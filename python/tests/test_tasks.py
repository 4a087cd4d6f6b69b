import asyncio
import collections
import gc
import os
import random
import signal
import threading
import time
from pathlib import Path

import pytest

import stayput
from stayput import exceptions, get, put, remote

pytestmark = pytest.mark.usefixtures("job")


@remote
def echo(value):
    return value


@remote
def sleep_after(path):
    path.touch()
    time.sleep(600)


def made_up(seed, depth=0):
    scalars = [None, True, 0, -(2**63), 2**64 - 1, 2**64, 0.5, "", "\0Tensor", "\ud800"]
    items = [made_up(seed, depth + 1) for _ in range(seed.randrange(4 - depth))]
    keyed = dict(zip(seed.sample(scalars, len(items)), items, strict=True))
    whole = [items, tuple(items), keyed, collections.OrderedDict(keyed)]
    return seed.choice([*whole, *whole, b"\xff", seed.choice(scalars)])


def test_values_keep_their_types():
    values = [made_up(random.Random(seed)) for seed in range(300)]
    assert repr(get([echo.remote(it) for it in values])) == repr(values)


def test_shared_and_deep_values_keep_their_shape():
    shared, deep = [], []
    for _ in range(200):
        deep = [deep]
    one, other = get(echo.remote([shared, shared]))
    assert one is other
    assert get(echo.remote(deep)) == deep


def test_only_a_ref_that_is_a_whole_argument_is_read():
    ref = put(1)
    assert get(echo.remote(value=echo.remote(ref))) == 1
    for nested in ({"in": (ref,)}, {"handle": [ref, 1, True, None]}):
        assert get(echo.remote(nested)) == nested


def test_tasks_that_wait_lend_their_cpus():
    @remote
    def factorial(n):
        return n * get(factorial.remote(n - 1)) if n else 1

    assert get(factorial.remote(4)) == 24


@pytest.mark.parametrize("count", [2, 8, 9, 300])
def test_each_of_several_results_has_a_ref(count):
    numbers = remote(lambda: range(count))
    assert get(numbers.options(num_returns=count).remote()) == list(range(count))
    with pytest.raises(ValueError, match=f"returned {count} values"):
        get(numbers.options(num_returns=count + 1).remote()[0])


def test_a_generator_ends_with_its_error():
    @remote
    def count():
        yield from range(3)
        raise KeyError("end")

    *items, last = count.remote()
    assert get(items) == [0, 1, 2]
    with pytest.raises(KeyError):
        get(last)


@pytest.mark.parametrize("options", [{"max_retries": 1}, {"retry_exceptions": True}])
def test_a_generator_refuses_to_be_retried(options):
    with pytest.raises(NotImplementedError, match="generator cannot be retried"):
        remote(lambda: (yield)).options(**options).remote()


def test_an_error_has_its_class_its_fields_and_its_traceback():
    @remote
    def read():
        open("/no/such/file")  # noqa: PTH123, SIM115

    with pytest.raises(FileNotFoundError) as caught:
        get(echo.remote(read.remote()))
    assert isinstance(caught.value, exceptions.RayTaskError)
    assert (caught.value.errno, caught.value.filename) == (2, "/no/such/file")
    assert 'open("/no/such/file")' in str(caught.value)


def test_an_error_keeps_any_class_but_one_that_would_end_the_caller():
    class Abort(BaseException):
        pass

    @remote
    def fail(kind):
        raise kind

    with pytest.raises(Abort):
        get(fail.remote(Abort))
    for kind in (KeyboardInterrupt, GeneratorExit, asyncio.CancelledError):
        with pytest.raises(exceptions.RayTaskError) as caught:
            get(fail.remote(kind))
        assert not isinstance(caught.value, kind)


def test_an_error_that_cannot_be_pickled_keeps_its_class():
    class PairError(Exception):
        def __init__(self, one, other):
            super().__init__(one + other)
            self.one = one

    @remote
    def fail(make):
        raise make()

    with pytest.raises(PairError) as caught:
        get(fail.remote(lambda: PairError(1, 2)))
    assert caught.value.one == 1
    for make in (lambda: KeyError(threading.Lock()), lambda: KeyError("x" * 10**6)):
        with pytest.raises(KeyError):
            get(fail.remote(make))


@pytest.mark.parametrize("collects", [False, True])
def test_a_value_that_cannot_be_unpickled_raises_its_own_error(collects):
    class Broken:
        def __reduce__(self):
            return int, ("no number",)

    (gc.enable if collects else gc.disable)()
    with pytest.raises(ValueError, match="no number"):
        get(put([bytes(1 << 20), Broken()]))
    assert gc.isenabled() == collects
    gc.enable()


def test_a_result_that_cannot_be_pickled_is_an_error():
    with pytest.raises(TypeError, match="lock"):
        get(remote(lambda: threading.Lock()).remote())


def test_a_registered_serializer_sends_what_cannot_be_pickled():
    class Locked:
        def __init__(self, count):
            self.count, self.lock = count, threading.Lock()

    count = remote(lambda locked: locked.count)
    stayput.util.register_serializer(
        Locked, serializer=lambda it: it.count, deserializer=Locked
    )
    assert get(count.remote(Locked(3))) == 3
    stayput.util.deregister_serializer(Locked)
    with pytest.raises(TypeError, match="cannot pickle"):
        count.remote(Locked(3))


def test_stop_iteration_is_an_error_and_no_value():
    async def read():
        return await remote(lambda: next(iter(()))).remote()

    with pytest.raises(exceptions.RayTaskError, match="StopIteration"):
        asyncio.run(read())


@pytest.mark.parametrize("how", ["crash", "raise"])
def test_retries_are_counted(tmp_path, how):
    @remote(retry_exceptions=[KeyError])
    def flaky(path):
        with path.open("a") as file:
            file.write("x")
        if path.read_text() == "xxx":
            return "done"
        if how == "crash":
            os._exit(1)
        raise KeyError

    assert get(flaky.options(max_retries=2).remote(tmp_path / "a")) == "done"
    with pytest.raises(exceptions.WorkerCrashedError if how == "crash" else KeyError):
        get(flaky.options(max_retries=1).remote(tmp_path / "b"))


@pytest.mark.parametrize("force", [False, True])
def test_a_cancelled_task_frees_its_cpus(tmp_path, until, force):
    ref = sleep_after.options(num_cpus=2).remote(tmp_path / "started")
    until((tmp_path / "started").exists)
    assert stayput.wait([ref], timeout=0) == ([], [ref])
    with pytest.raises(exceptions.GetTimeoutError):
        get(ref, timeout=0.01)
    stayput.cancel(ref, force=force)
    with pytest.raises(exceptions.TaskCancelledError):
        get(ref)
    assert get(echo.options(num_cpus=2).remote(1), timeout=60) == 1


def test_ctrl_c_ends_a_wait_which_does_not_hold_the_gil(tmp_path, until):
    ref = sleep_after.remote(tmp_path / "started")
    # A shell's background job starts with the signal ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)

    def interrupt():
        until((tmp_path / "started").exists)
        os.kill(os.getpid(), signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        threading.Thread(target=interrupt).start()
        get(ref)
    stayput.cancel(ref)


def test_a_task_has_its_variables_only_while_it_runs():
    read = remote(num_cpus=2)(lambda: os.environ.get("WORD"))
    nested = remote(lambda: get(read.remote()))
    env = {"env_vars": {"WORD": "set"}}
    assert get(nested.options(runtime_env=env).remote()) == "set"
    assert get(read.remote()) is None


def test_a_task_that_no_node_could_run_fails():
    with pytest.raises(exceptions.TaskUnschedulableError, match="disk"):
        get(echo.options(resources={"disk": 2}).remote(1))


@pytest.mark.parametrize("max_calls", [1, 3])
def test_a_worker_ends_after_max_calls(until, max_calls):
    pid = remote(max_calls=max_calls, max_retries=0)(lambda: os.getpid())
    in_turn = [get(pid.remote()) for _ in range(2 * max_calls)]
    assert list(collections.Counter(in_turn).values()) == [max_calls] * 2
    at_once = get([pid.remote() for _ in range(8)])
    assert max(collections.Counter(in_turn + at_once).values()) == max_calls
    until(lambda: not any(Path(f"/proc/{it}").exists() for it in in_turn))


def test_a_workers_last_result_stays_while_it_has_a_ref(until):
    last = remote(max_calls=1)(lambda: (os.getpid(), bytes(8 << 20))).remote()
    pid, size = get(remote(lambda it: (it[0], len(it[1]))).remote(last))
    assert size == 8 << 20 and get(last) == (pid, bytes(size))
    del last
    until(lambda: not Path(f"/proc/{pid}").exists())


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"accelerator_type": "H100"}, NotImplementedError, "accelerator_type"),
        ({"max_calls": -1}, ValueError, "max_calls"),
        ({"runtime_env": {"pip": ["x"]}}, NotImplementedError, "pip"),
        ({"num_cpu": 1}, ValueError, "num_cpu"),
        ({"num_gpus": float("nan")}, ValueError, "num_gpus"),
        ({"label_selector": {"zone": "in(a"}}, ValueError, "zone"),
    ],
)
def test_a_bad_option_is_named(options, error, text):
    with pytest.raises(error, match=text):
        echo.options(**options)
