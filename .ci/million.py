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


def megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{server.pid}/status").read_text())[1]) // 1024


def write(lines):
    text = "".join(json.dumps({"table": "big.rows", **line}) + "\n" for line in lines)
    acks = subprocess.run([program, "write", "--acks", *at], input=text, text=True, stdout=subprocess.PIPE, check=True)
    last = int(json.loads(acks.stdout.splitlines()[-1])["ts"])
    while int(json.loads(subprocess.check_output([program, "status", "--json", *at]))["changefeeds"][0]["checkpoint_ts"]) < last:
        time.sleep(0.2)


try:
    write([{"create": [{"name": "id", "type": "bigint", "key": True}, {"name": "v", "type": "varchar(99)"}]}])
    began, at_rest = time.monotonic(), []
    for stage in range(STAGES):
        starts = range(stage * ROWS // STAGES, (stage + 1) * ROWS // STAGES, PER_LINE)
        # Scattered keys, so that every data file spans them all.
        write({"put": [{"id": n * 7919 % ROWS, "v": f"{n:064}"} for n in range(s, s + PER_LINE)]} for s in starts)
        time.sleep(1)
        at_rest.append(megabytes("VmRSS"))
    print(f"{ROWS / (time.monotonic() - began):.0f} rows/s; {at_rest} MB after each fifth, and a peak of {megabytes('VmHWM')} MB")
    assert subprocess.check_output([program, "consume", *at]).count(b"\n") == ROWS
    # The peak depends on how full the buffers happen to get. A row has over 70 bytes, so 800,000 are 56 MB.
    assert at_rest[-1] - at_rest[0] < 12 and megabytes("VmHWM") < 128, "its memory grows"
finally:
    server.terminate()
    server.wait()
