"""A blind test of the checkers: a seeded sample of cargo-mutants' mutants, against the scenarios alone.

Usage: mutants.py SEED [COUNT]     (after `cargo install cargo-mutants`)

A build for each mutant would take hours. So a copy of the workspace gets all of them at once: each
function holds a copy of its body for each of its mutants, and a variable picks one at run time.
The few functions that cannot hold two bodies are mutated one build at a time.
"""

import json
import os
import random
import resource
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

WORK = Path("target/mutants")
TREE = WORK / "tree"
PROGRAM = WORK / "target/debug/crashlab"
TARGET = 0.85
# The scenarios that exercise each part, with the seeds that a mutant must survive.
SCENARIOS = {
    "wal/local": {"wal": 4000, "binlog": 300},
    "wal/object": {"wal-shared": 3000, "binlog": 300},
    "wal/broker": {"wal-shared": 3000, "binlog": 300},
    "wal": {"wal": 2000, "wal-shared": 1500, "binlog": 300},
    "region": {"wal": 2000, "wal-shared": 1500, "binlog": 300},
    "redo": {"redo": 1200, "pipeline": 150},
    "sink": {"sink": 1500, "pipeline": 150},
    "scheduler": {"scheduler": 2000, "pipeline": 150},
}
SWITCH = """
pub(crate) fn mutant() -> usize {
    static CHOSEN: std::sync::LazyLock<usize> =
        std::sync::LazyLock::new(|| std::env::var("MUTANT").map_or(0, |n| n.parse().unwrap()));
    *CHOSEN
}
"""


def cargo(*arguments):
    environment = {**os.environ, "CARGO_TARGET_DIR": str((WORK / "target").resolve())}
    return subprocess.run(["cargo", *arguments], cwd=TREE, env=environment, capture_output=True, text=True)


class Mutant:
    def __init__(self, number, listed):
        self.number, self.name, self.file = number, listed["name"], listed["file"]
        source = SOURCES[self.file]
        lines = source.splitlines(keepends=True)
        at = lambda place: sum(map(len, lines[: place["line"] - 1])) + place["column"] - 1
        start, end = at(listed["span"]["start"]), at(listed["span"]["end"])
        if listed["genre"] in ("MatchArm", "StructField") and source[end] == ",":
            end += 1
        function = listed["function"]["span"]
        # rustfmt ends a signature, and nothing before it, with a brace at the end of a line.
        self.body = (source.index("{\n", at(function["start"])), at(function["end"]))
        self.mutated = source[self.body[0] : start] + listed["replacement"] + source[end : self.body[1]]
        signature = source[at(function["start"]) : self.body[0]]
        self.alone = "const fn" in signature or "impl " in listed["function"]["return_type"]


def plant(mutants, switched):
    """Writes the tree, and gives the lines that each mutant takes."""
    places = {}
    for file, source in SOURCES.items():
        text, position = "", 0
        for body in sorted({m.body for m in mutants if m.file == file}):
            text += source[position : body[0]] + ("{ match crate::mutant() {\n" if switched else "")
            for mutant in (m for m in mutants if (m.file, m.body) == (file, body)):
                first = text.count("\n") + 1
                text += f"{mutant.number} => {mutant.mutated}\n" if switched else mutant.mutated
                places[mutant] = range(first, text.count("\n") + 1)
            text += f"_ => {source[body[0] : body[1]]} }} }}" if switched else ""
            position = body[1]
        text += source[position:]
        if (TREE / file).read_text() != text:
            (TREE / file).write_text(text)
    return places


def viable(mutants):
    """Those that compile."""
    while True:
        places = plant(mutants, switched=True)
        checked = cargo("check", "-p", "crashlab-core", "--message-format=json")
        if checked.returncode == 0:
            return mutants
        messages = [json.loads(line).get("message") or {} for line in checked.stdout.splitlines()]
        errors = [message for message in messages if message.get("level") == "error"]
        spans = [span for error in errors for span in error["spans"] if span["is_primary"]]
        blamed = lambda m: any(s["file_name"] == m.file and s["line_start"] in places[m] for s in spans)
        if not any(map(blamed, mutants)):
            sys.exit("".join(error["rendered"] for error in errors) + checked.stderr)
        mutants = [mutant for mutant in mutants if not blamed(mutant)]


def killer(number, scenarios):
    """The first violation with this mutant on, if there is one."""
    limit = lambda: resource.setrlimit(resource.RLIMIT_AS, (6 << 30, 6 << 30))
    environment = {**os.environ, "MUTANT": str(number), "CRASHLAB_WATCHDOG": "3s"}
    for divisor in (20, 1):
        for scenario, seeds in scenarios.items():
            options = ["--seeds", str(seeds // divisor), "--jobs", "1", "--no-shrink", "--out", WORK / "out"]
            ran = subprocess.run([PROGRAM, "run", scenario, *options, "--json"], env=environment, preexec_fn=limit, capture_output=True)
            for failure in json.loads(ran.stdout)["failures"]:
                return f"{failure['id']} {failure['invariant']}"


def test(mutant):
    part = next(part for part in SCENARIOS if mutant.file.startswith(f"core/src/{part}/"))
    killed = killer(mutant.number, SCENARIOS[part])
    print(f"killed   {mutant.name}  [{killed}]" if killed else f"SURVIVED {mutant.name}", flush=True)
    return bool(killed)


def build():
    built = cargo("build", "--bin", "crashlab")
    if built.returncode != 0:
        sys.exit(built.stderr)


seed, count = int(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 150
for file in subprocess.check_output(["git", "ls-files", "-co", "--exclude-standard"], text=True).splitlines():
    (TREE / file).parent.mkdir(parents=True, exist_ok=True)
    if Path(file).exists() and not ((TREE / file).exists() and (TREE / file).read_bytes() == Path(file).read_bytes()):
        shutil.copy(file, TREE / file)
listing = json.loads(cargo("mutants", "--list", "--json", "-p", "crashlab-core").stdout)
# Mutants outside functions change constants: sizes and defaults.
listing = [listed for listed in listing if listed["function"]]
SOURCES = {listed["file"]: (TREE / listed["file"]).read_text() for listed in listing}
with open(TREE / "core/src/lib.rs", "a") as root:
    root.write(SWITCH)
random.Random(seed).shuffle(listing)
candidates = [Mutant(number, listed) for number, listed in enumerate(listing[: 2 * count], 1)]

together, sample = viable([mutant for mutant in candidates if not mutant.alone]), []
for mutant in candidates:
    if len(sample) < count and mutant.alone:
        plant([mutant], switched=False)
        sample += [mutant] if cargo("check", "-p", "crashlab-core").returncode == 0 else []
    elif len(sample) < count and mutant in together:
        sample.append(mutant)
print(f"{len(sample)} viable among the first {sample[-1].number} of {len(listing)}, shuffled by seed {seed}", flush=True)

plant([mutant for mutant in sample if not mutant.alone], switched=True)
build()
most = {name: max(part.get(name, 0) for part in SCENARIOS.values()) for part in SCENARIOS.values() for name in part}
with ThreadPoolExecutor(os.cpu_count()) as pool:
    control = pool.submit(killer, 0, most)
    kills = list(pool.map(test, [mutant for mutant in sample if not mutant.alone]))
if control.result():
    sys.exit(f"the scenarios fail with no mutant on: {control.result()}")
for mutant in (mutant for mutant in sample if mutant.alone):
    plant([mutant], switched=False)
    build()
    kills.append(test(mutant))
print(f"{sum(kills)} of {len(kills)} killed: {sum(kills) / len(kills):.1%}")
sys.exit(0 if sum(kills) >= TARGET * len(kills) else 1)
