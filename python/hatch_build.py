"""Adds the programs moed and moed-load to the wheel, as the Makefile builds them.

Where they cannot be built, the wheel holds the client alone, and a note that says why. MOED_BUILD
is the Makefile's BUILD, so that objects which are there already are used again.
"""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PROGRAMS = ("moed", "moed-load")


class CannotBuild(Exception):
    """Its message is the reason, as the end of a sentence."""


def run(*command: object, folder: Path) -> None:
    """Runs a tool in the folder. If it fails, the first lines of its errors are the reason."""
    words = list(map(str, command))
    try:
        done = subprocess.run(
            words, cwd=folder, stderr=subprocess.PIPE, text=True, errors="replace"
        )
    except FileNotFoundError:
        raise CannotBuild(f"{words[0]} is not installed") from None
    if done.returncode:
        lines = done.stderr.splitlines()[:20]
        raise CannotBuild("\n".join([f"{words[0]} failed:", *lines]))


def build_programs(checkout: Path, into: Path) -> None:
    """Builds the programs, and copies them without their debugging symbols."""
    if sys.platform != "linux":
        raise CannotBuild("the daemon runs only on Linux")
    if not (checkout / "experts/moed.h").exists():
        raise CannotBuild("the folder python/ was built apart from moed's other sources")
    build = os.environ.get("MOED_BUILD", "build")
    run("make", f"BUILD={build}", *(f"{build}/{name}" for name in PROGRAMS), folder=checkout)
    for name in PROGRAMS:
        run("strip", "-o", into / name, f"{build}/{name}", folder=checkout)


class ProgramsHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":  # moed.programs then runs what make has put in the checkout
            return
        self._staging = TemporaryDirectory()
        staging, checkout = Path(self._staging.name), Path(self.root).parent
        try:
            build_programs(checkout, staging)
        except CannotBuild as reason:
            note = f"only moed's Python client was installed, because {reason}"
            self.app.display_warning(note)
            (staging / "absent.txt").write_text(note, "utf-8")
        else:
            platform = sysconfig.get_platform().replace("-", "_")
            build_data |= {"pure_python": False, "tag": f"py3-none-{platform}"}
        build_data["force_include"][str(staging)] = "moed/bin"
        if (checkout / "experts/moed.h").exists():
            build_data["force_include"][str(checkout / "LICENSE")] = "moed/LICENSE"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        if version != "editable":
            self._staging.cleanup()
