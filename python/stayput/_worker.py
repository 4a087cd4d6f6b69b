"""A worker's `main`. Its one argument, if it has any, is the job's launcher."""

import json
import os
import sys

from . import _native, _running, _session
from ._hosts import Worker

_VISIBLE = "CUDA_VISIBLE_DEVICES"
_LEAVE_VISIBLE = "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES"


def _take_gpus() -> dict[str, str]:
    """The ids of the GPUs that the node has given this worker, each with Ray's for it.

    That is its entry in the node's variable, or else its number. Frameworks call `int`
    on those, and on the worker's variable.
    """
    given = os.environ.pop("_STAYPUT_GIVEN_GPUS", "")
    of_node = os.environ.pop("_STAYPUT_NODE_GPUS", None)
    order = os.environ.pop("_STAYPUT_GPU_ORDER", "").split(",")
    if not given:
        return {}
    names = of_node.split(",") if of_node else map(str, range(len(order)))
    known = dict(zip(order, names, strict=False))
    gpus = {it: known.get(it, it).strip() for it in given.split(",")}
    if os.environ.get(_LEAVE_VISIBLE, "").lower() not in ("1", "true"):
        os.environ[_VISIBLE] = ",".join(gpus.values())
    elif of_node is None:
        del os.environ[_VISIBLE]
    else:
        os.environ[_VISIBLE] = of_node
    return gpus


def main() -> None:
    # Neither variable must reach a job that this process's code starts.
    os.environ.pop(_session.WORKER_VARIABLE, None)
    # A Rust program's job has none.
    job = json.loads(os.environ.pop(_session.JOB_VARIABLE, '{"id": ""}'))
    if job.get("stayput", _native.VERSION) != _native.VERSION:
        sys.exit(
            f"this node has stayput-actors {_native.VERSION} and the driver "
            f"{job['stayput']}; install the same on both"
        )
    python, mismatch = "{}.{}".format(*sys.version_info), None
    if job.get("python", python) != python:
        mismatch = (
            f"the driver has Python {job['python']}, and this node's {sys.executable} "
            f"is {python}; put the driver's version on the node's PATH"
        )
    path, folder = job.get("path", []), job.get("folder")
    if job.get("has_files"):
        from pathlib import Path

        from ._shipping import unpack

        files = unpack(Path(sys.argv[1]))
        folder = folder and str(files / "working_dir")
        path = [str(files / "working_dir"), str(files / "py_modules"), *path]
    if folder:
        os.chdir(folder)
    if not mismatch:
        sys.path[:] = dict.fromkeys([*path, *sys.path])
    _session.session = _session.Session(job, is_driver=False)
    gpus = _take_gpus()
    _running.gpu_ids = list(gpus.values())
    if job.get("is_quiet"):
        sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: PTH123, SIM115
    _native.serve(Worker(mismatch), list(gpus))


if __name__ == "__main__":
    main()
