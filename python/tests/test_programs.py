"""Whole programs: the examples, Ray's imports, and jobs on a cluster."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def output(*command, env=None):
    done = subprocess.run(
        command, env=os.environ | (env or {}), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def cluster(tmp_path_factory):
    """The variables that lead to a head, which the installed command has started."""
    home = str(tmp_path_factory.mktemp("home"))
    env = {f"XDG_{name}_HOME": home for name in ("CONFIG", "STATE", "CACHE")}
    output("stayput", "start", "--head", "--port=0", "--dashboard=127.0.0.1:0", env=env)
    yield env
    output("stayput", "stop", env=env)


@pytest.fixture
def rust_driver():
    if "STAYPUT_TEST_RUST_DRIVER" not in os.environ:
        pytest.skip("python/tests/run builds the Rust program that this needs")
    return os.environ["STAYPUT_TEST_RUST_DRIVER"]


@pytest.mark.parametrize("path", ["README.md", "docs/guide/python.md"])
def test_the_manuals_programs_print_what_it_says(run, path):
    page = (ROOT / path).read_text()
    programs = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert programs
    for program in programs:
        assert run(program).splitlines() == re.findall(r"# prints (.*)", program)


def test_generators_stay_exact_through_a_trainers_death():
    printed = output(
        sys.executable, ROOT / "python/examples/rl_sync.py", "--model=made-up"
    )
    assert printed.count("logits exact") == 4
    assert "trainer 1 was killed" in printed


def test_rust_and_python_call_each_other(rust_driver):
    assert "step 3: [12.0, 12.0, 12.0, 12.0] scores 4.8" in output(rust_driver)


def test_they_do_on_a_cluster_which_shows_both(rust_driver, cluster):
    assert "scores 4.8" in output("stayput", "run", rust_driver, env=cluster)
    listed = output("stayput", "list", "actors", "--all", env=cluster)
    assert "Generator#0" in listed
    assert "Scorer#0" in listed


def test_a_ray_program_runs_unchanged(run):
    script = """
import ray
from ray.util.queue import Queue
try:
    import ray.serve
except ImportError as error:
    print(error)

@ray.remote
def name():
    import ray.util.collective
    return ray.__name__

for _ in range(2):
    ray.init()
    print(ray.get(name.remote()))
    ray.shutdown()
"""
    printed = run(script, "-m", "stayput.as_ray").splitlines()
    assert printed == ["Stayput does not support ray.serve", "stayput", "stayput"]


def test_importing_from_a_module_of_rays_keeps_the_function_of_its_name(run):
    script = """
import ray
from ray.types import ObjectRef
from ray.util.placement_group import placement_group
print(ray.util.placement_group is placement_group, ray.ObjectRef is ObjectRef)
"""
    assert run(script, "-m", "stayput.as_ray") == "True True\n"


@pytest.mark.parametrize(
    ("ignore", "logged"), [("0", {"dropped", "waited", "task"}), ("1", set())]
)
def test_an_error_that_nobody_reads_is_logged(run, ignore, logged):
    script = """
import stayput
def fail(name):
    raise KeyError(name)
@stayput.remote
class Failing:
    def fail(self, name):
        fail(name)
def read(ref):
    try:
        stayput.get(ref)
    except KeyError:
        pass
stayput.init(num_cpus=1)
actor, task = Failing.remote(), stayput.remote(fail)
task.remote("task")
read(task.remote("read"))
actor.fail.remote("dropped")
stayput.wait([actor.fail.remote("waited")])
read(actor.fail.remote(actor.fail.remote("passed")))
"""
    printed = run(script, env={"RAY_IGNORE_UNHANDLED_ERRORS": ignore})
    assert sorted(re.findall(r"KeyError: '(\w+)'", printed)) == sorted(logged)


@pytest.mark.parametrize(("leave", "visible"), [("0", "['0', '1']"), ("1", "['', '']")])
def test_gpus_are_given_out(run, leave, visible):
    script = """
import os, stayput
stayput.init(num_cpus=2, num_gpus=2)
@stayput.remote(num_gpus=1)
class User:
    def seen(self):
        return stayput.get_gpu_ids(), os.environ["CUDA_VISIBLE_DEVICES"]
users = [User.remote(), User.remote()]
ids, visible = zip(*sorted(stayput.get([it.seen.remote() for it in users])))
print(ids, list(visible))
"""
    # With none to be seen, the GPUs are only counted, on any machine.
    env = {
        "CUDA_VISIBLE_DEVICES": "",
        "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": leave,
    }
    assert run(script, env=env).strip() == f"([0], [1]) {visible}"


def test_a_gpu_task_empties_the_cache_and_a_failed_gpu_ends_its_worker(run):
    script = """
import sys, types, stayput
stayput.init(num_cpus=1, num_gpus=1)
@stayput.remote(num_gpus=1)
def use(has_fault=False):
    # A double of PyTorch, which counts.
    torch = sys.modules.setdefault("torch", types.ModuleType("torch"))
    emptied = vars(torch).setdefault("emptied", [])
    def empty_cache():
        if has_fault:
            raise RuntimeError("CUDA error")
        emptied.append(1)
    torch.cuda = types.SimpleNamespace(empty_cache=empty_cache)
    if has_fault:
        raise KeyError("its own")
    return len(emptied)
print([stayput.get(use.remote()) for _ in range(3)])
try:
    stayput.get(use.remote(True))
except KeyError:
    print(stayput.get(use.remote()))
"""
    assert run(script, env={"CUDA_VISIBLE_DEVICES": ""}) == "[0, 1, 2]\n0\n"


def test_a_removed_nodes_actors_restart_elsewhere_or_die(run):
    script = """
import pytest, stayput
from stayput.cluster_utils import Cluster
cluster = Cluster(initialize_head=True, connect=True)
@stayput.remote(num_cpus=0, resources={"disk": 1})
class Where:
    def node(self):
        return stayput.get_runtime_context().get_node_id()
first = cluster.add_node(resources={"disk": 2})
plain, restarting = Where.remote(), Where.options(max_restarts=1).remote()
print(*stayput.get([plain.node.remote(), restarting.node.remote()]))
cluster.add_node(resources={"disk": 2})
cluster.remove_node(first)
print(*(it["NodeID"] for it in stayput.nodes()))
print(stayput.get(restarting.node.options(max_task_retries=1).remote()))
with pytest.raises(stayput.exceptions.RayActorError):
    stayput.get(plain.node.remote())
with pytest.raises(ValueError, match="the driver is on this node"):
    cluster.remove_node(cluster.head_node)
"""
    lines = [it for it in run(script).splitlines() if it.startswith("node")]
    assert lines == ["node1 node1", "node0 node2", "node2"]


def test_each_node_has_its_own_number_of_gpus(run):
    script = """
import stayput
from stayput.cluster_utils import Cluster
cluster = Cluster()
for gpus in (1, 0, 2):
    cluster.add_node(num_gpus=gpus)
stayput.init(cluster.address)
print([it["Resources"].get("GPU") for it in stayput.nodes()])
context = stayput.get_runtime_context
where = stayput.remote(lambda: (context().get_node_id(), stayput.get_gpu_ids()))
print(stayput.get(where.options(num_gpus=2).remote()))
"""
    printed = run(script, env={"CUDA_VISIBLE_DEVICES": ""})
    assert printed.splitlines() == ["[1.0, None, 2.0]", "('node2', [0, 1])"]


def test_labels_pick_a_node(run):
    script = """
import stayput
from stayput.cluster_utils import Cluster
cluster = Cluster()
for zone in "ab":
    cluster.add_node(node_name=zone, labels={"zone": zone})
stayput.init(cluster.address)
where = stayput.remote(lambda: stayput.get_runtime_context().get_node_id())
last = [{"label_selector": {"zone": "!in(b, c)"}}]
for wanted in ("b", "!a", "in(c, b)", "c"):
    call = where.options(label_selector={"zone": wanted}, fallback_strategy=last)
    print(stayput.get(call.remote()), end="")
"""
    assert run(script) == "bbba"


def test_a_jobs_files_go_to_the_cluster_and_a_detached_actor_stays(
    run, cluster, tmp_path
):
    (tmp_path / "work").mkdir()
    (tmp_path / "work/word.txt").write_text("carried")
    (tmp_path / "work/large.bin").touch()
    (tmp_path / "work/helper.py").write_text("NUMBER = 7")
    start = """
import os, shutil, stayput
env = {"working_dir": "work", "excludes": ["*.bin"], "env_vars": {"WORD": "set"}}
stayput.init("auto", namespace="shared", runtime_env=env)
shutil.rmtree("work")
@stayput.remote(name="reader", lifetime="detached")
class Reader:
    def read(self):
        import helper
        word, is_there = open("word.txt").read(), os.path.exists("large.bin")
        return [helper.NUMBER, word, os.environ["WORD"], is_there]
stayput.get(Reader.remote().read.remote())
"""
    find = """
import json, stayput
stayput.init("auto", namespace="shared")
print(json.dumps(stayput.get(stayput.get_actor("reader").read.remote())))
"""
    run(start, env=cluster)
    assert json.loads(run(find, env=cluster)) == [7, "carried", "set", False]


def test_a_package_that_a_node_lacks_is_named(run, cluster, tmp_path):
    (tmp_path / "rare.py").write_text("__version__ = '1.2'\ndef one(): return 1")
    script = """
import os, rare, stayput
stayput.init("auto")
os.remove("rare.py")
try:
    stayput.get(stayput.remote(lambda: rare.one()).remote())
except RuntimeError as error:
    print(error)
"""
    assert "it has rare none where the driver has 1.2" in run(script, "-B", env=cluster)


def test_a_secret_file_that_is_set_outranks_that_of_the_last_head(
    run, cluster, tmp_path
):
    script = """
import stayput
try:
    stayput.init("auto")
except ConnectionError as error:
    print(error)
"""
    missing = str(tmp_path / "missing")
    assert missing in run(script, env=cluster | {"STAYPUT_SECRET_FILE": missing})


def test_a_submitted_script_that_hangs_shows_its_stack_and_ends_with_its_code(
    cluster, tmp_path, until
):
    script = f"""
import os, sys, time, stayput
stayput.init()
def wait_for_the_file():
    while not os.path.exists("{tmp_path}/go"):
        time.sleep(0.01)
@stayput.remote
class Stuck:
    def work(self):
        wait_for_the_file()
stayput.get(Stuck.remote().work.remote())
print("through")
sys.exit(3)
"""
    path = tmp_path / "script.py"
    path.write_text(script)
    job = output("stayput", "submit", "--", "env", sys.executable, path, env=cluster)
    job = job.strip()
    until(lambda: "wait_for_the_file" in output("stayput", "why", env=cluster))
    (tmp_path / "go").touch()
    waited = subprocess.run(["stayput", "wait", job], env=os.environ | cluster)
    assert waited.returncode == 3
    assert "through" in output("stayput", "logs", "--job", job, env=cluster)
    assert "failed" in output("stayput", "list", "jobs", "--all", env=cluster)
