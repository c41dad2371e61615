"""Follows docs/tutorial.md in an empty folder, as a newcomer would, with no compiler flags.

Usage: tutorial.py GIT_URL EMPTY_DIR
"""

import os
import re
import subprocess
import sys
from pathlib import Path

url, scratch = sys.argv[1], Path(sys.argv[2])
page = Path("docs/tutorial.md").read_text()
environment = {**os.environ, "RUSTFLAGS": ""}
test = scratch / "settings/tests/settings.rs"


def cargo_test():
    ran = subprocess.run(["cargo", "test"], cwd=scratch / "settings", env=environment, capture_output=True, text=True)
    return ran.returncode, ran.stdout + ran.stderr


for kind, block in re.findall(r"^```(\w+)\n(.*?)^```", page, re.S | re.M):
    if kind == "sh":
        subprocess.run(["sh", "-ec", block.replace("URL", '"$0"'), url], cwd=scratch, env=environment, check=True)
    elif kind == "rust":
        test.parent.mkdir()
        test.write_text(block)
    elif kind == "diff":
        before, added = (line[1:] for line in block.splitlines(keepends=True))
        test.write_text(test.read_text().replace(before, before + added))
    elif kind == "console":
        status, output = cargo_test()
        assert status != 0 and block.removeprefix("$ cargo test\n") in output, output
        assert (scratch / "settings/reports/settings/index.html").exists()
status, output = cargo_test()
assert status == 0, output
assert test.read_text() == Path("examples/tutorial/tests/settings.rs").read_text()
print("the tutorial works")
