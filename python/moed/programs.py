"""The commands moed and moed-load, which hand the process over to the C program of that name."""

import os
import signal
import sys
from pathlib import Path

PACKAGE = Path(__file__).parent
CHECKOUT = PACKAGE.parent.parent  # if the installation is editable


def is_compiled(path: Path) -> bool:
    """Whether path is an ELF program, and so not another installation's script like this one."""
    try:
        with path.open("rb") as file:
            return file.read(4) == b"\x7fELF" and os.access(path, os.X_OK)
    except OSError:
        return False


def find(name: str) -> Path | None:
    """The program in the wheel, in an editable installation's checkout, or else on PATH. A client
    that was installed alone must not hide a daemon that was installed in another way."""
    folders = [PACKAGE / "bin", *map(Path, os.get_exec_path())]
    if (CHECKOUT / "experts/moed.h").exists():
        folders.insert(1, CHECKOUT / "build")
    return next(filter(is_compiled, (folder / name for folder in folders)), None)


def run(name: str) -> None:
    program = find(name)
    if not program:
        note = PACKAGE / "bin/absent.txt"
        reason = note.read_text("utf-8") if note.exists() else f"run make in {CHECKOUT} first"
        sys.exit(
            f"{name}: {reason}\nmoed.Client still works. For this command, mend that and run pip "
            "again with --force-reinstall --no-cache-dir, or install a wheel from `make wheel`."
        )
    for number in signal.SIGPIPE, signal.SIGXFSZ:  # Python ignores these, and exec would keep that
        signal.signal(number, signal.SIG_DFL)
    os.execv(program, [name, *sys.argv[1:]])


def moed() -> None:
    run("moed")


def moed_load() -> None:
    run("moed-load")
