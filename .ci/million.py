"""Passes a million rows through `crashlab-cdc local`, and fails if its memory grows with them.

Usage: million.py CDC_PROGRAM
"""

import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROWS, STAGES, PER_LINE = 1_000_000, 5, 1_000
program, scratch = sys.argv[1], tempfile.TemporaryDirectory()
at = ["--dir", scratch.name]
server = subprocess.Popen([program, "local", scratch.name])


def write(lines):
    text = "".join(json.dumps({"table": "big.rows", **line}) + "\n" for line in lines)
    acks = subprocess.run([program, "write", "--acks", *at], input=text, text=True, stdout=subprocess.PIPE, check=True)
    last = int(json.loads(acks.stdout.splitlines()[-1])["ts"])
    while int(json.loads(subprocess.check_output([program, "status", "--json", *at]))["changefeeds"][0]["checkpoint_ts"]) < last:
        time.sleep(0.2)


try:
    write([{"create": [{"name": "id", "type": "bigint", "key": True}, {"name": "v", "type": "varchar(99)"}]}])
    began, peaks = time.monotonic(), []
    for stage in range(STAGES):
        starts = range(stage * ROWS // STAGES, (stage + 1) * ROWS // STAGES, PER_LINE)
        # Scattered keys, so that every data file spans them all.
        write({"put": [{"id": n * 7919 % ROWS, "v": f"{n:064}"} for n in range(s, s + PER_LINE)]} for s in starts)
        peaks.append(int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.pid}/status").read_text())[1]) // 1024)
    print(f"{ROWS / (time.monotonic() - began):.0f} rows/s; peak memory after each fifth: {peaks} MB")
    assert subprocess.check_output([program, "consume", *at]).count(b"\n") == ROWS
    assert peaks[-1] < 1.25 * peaks[1], "its memory grows"
finally:
    server.terminate()
    server.wait()
