"""Runs a program with `import ray` meaning Stayput, in it and in all that it starts.

python -m stayput.as_ray SCRIPT [ARGUMENT...]
python -m stayput.as_ray -m MODULE [ARGUMENT...]
"""

import os
import sys
from pathlib import Path


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1] in ("-h", "--help"):
        print(__doc__)
        sys.exit(0 if sys.argv[1:] else 2)
    path = [str(Path(__file__).with_name("_as_ray")), os.environ.get("PYTHONPATH")]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, path))}
    os.execve(sys.executable, [sys.executable, *sys.argv[1:]], env)


if __name__ == "__main__":
    main()
