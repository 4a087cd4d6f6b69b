"""Builds the wheel with maturin, and puts the `stayput` command in it.

`pip install ./python -C profile=dev` makes an unoptimised one.
"""

import importlib.util
import json
import os
import shutil
import subprocess
from pathlib import Path
from typing import Any

import maturin

_DATA = Path("stayput_actors.data")


def _output(*command: str) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def build_wheel(
    wheel_directory: str,
    config_settings: dict[str, Any] | None = None,
    metadata_directory: str | None = None,
) -> str:
    for program in ("cargo", "g++"):
        if shutil.which(program) is None:
            raise SystemExit(f"building stayput-actors takes {program}; install it")
    clang = importlib.util.find_spec("clang")
    if "LIBCLANG_PATH" not in os.environ and clang and clang.origin:
        os.environ["LIBCLANG_PATH"] = str(Path(clang.origin).with_name("native"))
        # That package has none of the compiler's own headers.
        headers = _output("g++", "-print-file-name=include").strip()
        os.environ["BINDGEN_EXTRA_CLANG_ARGS"] = f"-I{headers}"

    profile = "--profile=" + (config_settings or {}).get("profile", "release")
    build = ["cargo", "build", "--locked", "--features=wheel", "--bin=stayput-of-wheel"]
    built = _output(*build, profile, "--message-format=json-render-diagnostics")
    programs = (json.loads(line).get("executable") for line in built.splitlines())
    command = _DATA / "scripts" / "stayput"
    command.parent.mkdir(parents=True, exist_ok=True)
    try:
        _output("strip", "-o", str(command), next(filter(None, programs)))
        settings = {"maturin.build-args": f"{profile} --compatibility=linux"}
        return str(maturin.build_wheel(wheel_directory, settings, metadata_directory))
    finally:
        shutil.rmtree(_DATA)
