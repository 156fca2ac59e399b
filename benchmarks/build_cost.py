"""The time and the private memory of a build: python -m benchmarks.build_cost SOURCE [build's flags]"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.engines import memory_bytes
from benchmarks.workspace import COMMAND


def main(source, *flags):
    with tempfile.TemporaryDirectory(dir=Path(source).parent) as folder:
        start, peak = time.perf_counter(), 0
        build = subprocess.Popen([*COMMAND, "build", source, "-o", folder, "--target", "cpu", *flags])
        while build.poll() is None:
            peak = max(peak, memory_bytes("RssAnon", build.pid))
            time.sleep(0.02)
        if build.returncode:
            sys.exit(build.returncode)
        print(
            f"\n{time.perf_counter() - start:.0f} s in all; private memory peaked at {peak / 2**30:.2f} GiB"
        )
        subprocess.run([*COMMAND, "verify", folder], check=True)
        subprocess.run(
            [*COMMAND, "bench", folder, "--prompt-tokens=16", "--tokens=16", "--repeat=1"], check=True
        )


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main(*sys.argv[1:])
