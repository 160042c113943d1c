"""Starts a gateway under limits that the system enforces, as a service manager or a shell would."""

import sys
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path

from ..report import Finding
from ..rig import Contender, Rig

# For each process, and counted as `prlimit --data` does: stacks and all.
MEMORY_BYTES = 2 * 10**9
# The least under which a worker takes as many calls as it does by default.
FULL_HOUSE_BYTES = 44 * 10**8
_PROGRAM = Path(sys.executable).with_name("jan-api")


async def start_capped(
    rig: Rig, tables: str = "", *, server: str = "", files: int = 0, memory: int = MEMORY_BYTES
) -> Contender:
    """It has a temporary folder of its own, `tmp` in its home."""
    home = rig.new_home()
    (home.path / "tmp").mkdir()
    lines = [
        "#!/bin/sh -e",
        f"ulimit -d {memory // 1024}",
        f"ulimit -n {files}" if files else "",
        f'TMPDIR="$HOME/tmp" exec "{_PROGRAM}" "$@"',
    ]
    program = home.path / "capped"
    program.write_text("\n".join(lines))
    program.chmod(0o700)
    return await rig.start_ours(tables, server=server, home=home, program=program)


async def run_apart(scenarios: Iterable[Callable[[Rig], Awaitable[list[Finding]]]]) -> list[Finding]:
    """Each has an upstream of its own, since that releases its held streams only once."""
    findings = []
    for scenario in scenarios:
        async with Rig() as rig:
            findings += await scenario(rig)
    return findings
