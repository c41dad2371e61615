"""Measures the search against its targets, and prints the figures of docs/figures.md.

Usage: search.py RELEASE_PROGRAM DEBUG_PROGRAM [SCENARIO...]
"""

import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# Scenario: the seeds that must pass, the seeds that must catch each bug, the most shrunk steps.
TARGETS = {
    "pipeline": (20_000, 10_000, 20),
    "binlog": (50_000, 10_000, 20),
    "scheduler": (50_000, 10_000, 20),
    "sink": (50_000, 5_000, 15),
    "redo": (50_000, 5_000, 15),
    "wal-shared": (50_000, 10_000, 20),
    "wal": (100_000, 5_000, 15),
}
STARTS = 3

release, debug, *chosen = sys.argv[1:]
out = tempfile.TemporaryDirectory()
misses = []


def require(holds, what):
    if not holds:
        misses.append(what)
        print(f"MISSED: {what}")


def resident_mb(pid):
    """The memory of a process and its workers, or 0 if one of them has just gone."""
    try:
        pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
        workers = [child for task in Path(f"/proc/{pid}/task").iterdir() for child in (task / "children").read_text().split()]
    except OSError:
        return 0
    return pages * os.sysconf("SC_PAGE_SIZE") / 2**20 + sum(map(resident_mb, workers))


def crashlab(*arguments, program=release):
    """The JSON output, and the memory in MB as it went."""
    process = subprocess.Popen([program, *map(str, arguments), "--json"], stdout=subprocess.PIPE)
    memory = []
    while True:
        try:
            return json.loads(process.communicate(timeout=0.2)[0]), memory
        except subprocess.TimeoutExpired:
            memory.append(resident_mb(process.pid))


def long_run(scenario, seeds):
    run, memory = crashlab("run", scenario, "--seeds", seeds, "--out", out.name)
    early, late = max(memory[: len(memory) // 10 + 1]), max(memory)
    unseen = [name for name, count in {**run["faults"], **run["probes"]}.items() if count == 0]
    print(
        f"{scenario}: {run['seeds']} seeds, {run['failed']} failed, {run['excused'] / run['seeds']:.1%} excused,"
        f" {run['seeds'] / run['scenarios'][0]['cpu_seconds']:.0f} seeds/CPU-second, {run['operations'] / run['seeds']:.0f} operations"
        f" and {run['simulated_seconds'] / run['seeds']:.1f} simulated seconds a seed,"
        f" {early:.1f} MB after a tenth and {late:.1f} MB after all"
    )
    require(not run["failures"], f"{scenario} passes: {[failure['id'] for failure in run['failures']]}")
    require(not unseen, f"{scenario} fires every fault and reaches every probe: {unseen}")
    require(run["excused"] < run["seeds"] / 10, f"{scenario} excuses under 10% of its seeds")
    if scenario == "pipeline":
        share = run["probes"]["checkpoint-passed-a-row-under-faults"] / run["seeds"]
        print(f"pipeline: the checkpoint passed a row under faults in {share:.1%} of seeds")
        require(share >= 0.9, "90% of pipeline seeds do real work under faults")
    require(late - early < 20, f"{scenario} runs in flat memory")


def one_digest(scenario):
    variants = [(release, 1, []), (release, 2, []), (release, 2, ["--check-determinism"]), (debug, 2, [])]
    runs = [crashlab("run", scenario, "--seeds", 300, "--jobs", jobs, *more, program=program)[0] for program, jobs, more in variants]
    require(len({(run["digest"], run["failed"]) for run in runs}) == 1, f"{scenario} has one digest")


def catch(bug, limit, steps_max):
    seeds, steps, seconds = [], [], []
    for start in [0] + [random.getrandbits(63) for _ in range(STARTS - 1)]:
        run, _ = crashlab("run", bug["scenario"], "--bug", bug["name"], "--start", start, "--seeds", limit, "--no-shrink", "--out", out.name)
        require(run["failures"], f"{bug['name']} is caught within {limit} seeds from {start}")
        for failure in run["failures"]:
            again = crashlab("replay", failure["id"])[0]["failures"]
            require([f["message"] for f in again] == [failure["message"]], f"{failure['id']} replays")
            began = time.monotonic()
            shrunk = crashlab("shrink", failure["id"], "--out", out.name)[0]["failures"][0]
            require(shrunk["steps"] <= steps_max, f"{failure['id']} shrinks to {steps_max} steps, not {shrunk['steps']}")
            seeds.append(run["seeds"])
            steps.append(shrunk["steps"])
            seconds.append(time.monotonic() - began)
    if seeds:
        print(f"{bug['name']}: caught within {max(seeds)} seeds, shrunk to at most {max(steps)} steps in {max(seconds):.1f} s", flush=True)
    return steps


steps = []
for scenario in chosen or TARGETS:
    seeds, limit, steps_max = TARGETS[scenario]
    long_run(scenario, seeds)
    one_digest(scenario)
    for bug in crashlab("list")[0]["bugs"]:
        if bug["scenario"] == scenario:
            steps += catch(bug, limit, steps_max)
score = crashlab("score", *chosen, "--start", "random")[0]
print(f"score from {score['start']}: the medians add up to {score['cpu_seconds']:.1f} CPU-seconds")
require(all(bug["caught"] for bug in score["bugs"]) and score["cpu_seconds"] < 120, "score catches every bug in 120 CPU-seconds")
print(f"median shrunk case: {statistics.median(steps):.0f} steps")
require(statistics.median(steps) <= 6, "the median shrunk case has at most 6 steps")
sys.exit(1 if misses else 0)
