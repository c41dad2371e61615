"""Prints the scoreboard: python3 .ci/scoreboard.py target/release/crashlab > reports/scoreboard.md"""

import json
import subprocess
import sys
from statistics import geometric_mean

STARTS, RATES = 9, (3, 10, 30)
# The baseline misses one bug however long it runs, so its searches are cut short.
BASELINE_SEEDS = 1_000
TACTICS = ("swarm", "probes", "unsynced", "bursts", "stalls", "oracle")


def score(*options):
    command = [sys.argv[1], "score", "--json", "--starts", STARTS, *options]
    bugs = json.loads(subprocess.run(list(map(str, command)), stdout=subprocess.PIPE).stdout)["bugs"]
    return {bug["name"]: bug for bug in bugs}


def mean(scores, names):
    return geometric_mean(scores[name]["median_cpu_seconds"] for name in names)


def cells(bug):
    missed = f", {bug['misses']} missed" if bug["misses"] else ""
    return f"{bug['median_seeds']}{missed} | {bug['median_cpu_seconds']:.3f}"


ours = score()
baselines = {rate: score("--search", "uniform", "--rate", rate, "--seeds", BASELINE_SEEDS) for rate in RATES}
rate = min(RATES, key=lambda rate: mean(baselines[rate], ours))
baseline = baselines[rate]
ranked = sorted(ours, key=lambda name: -baseline[name]["median_cpu_seconds"])
hardest = ranked[:10]
only = ("--bug", ",".join(hardest), "--seeds", BASELINE_SEEDS)
others = {"`--search guided`": score(*only, "--search", "guided")}
others |= {f"`--without {tactic}`": score(*only, "--without", tactic) for tactic in TACTICS}

print(f"""# Scoreboard

`python3 .ci/scoreboard.py target/release/crashlab > reports/scoreboard.md` makes this page.
[The search](../docs/search.md) explains the terms. Each figure is the median of {STARTS} searches, so
differences below about a third are noise.

- {sum(bug["caught"] for bug in ours.values())} of {len(ours)} bugs are caught from every start.
- The medians add up to {sum(bug["median_cpu_seconds"] for bug in ours.values()):.1f} CPU-seconds.
- On the baseline's ten hardest bugs, it needs {mean(baseline, hardest) / mean(ours, hardest):.1f} times the CPU time of the default search
  (geometric mean). A search that misses is stopped after {BASELINE_SEEDS:,} seeds and counts with the time
  that it spent, which flatters it.

## Each bug

The baseline's hardest come first.

| Bug | Seeds | CPU-seconds | Baseline's seeds | Baseline's CPU-seconds |
|---|--:|--:|--:|--:|""")
for name in ranked:
    print(f"| `{name}` | {cells(ours[name])} | {cells(baseline[name])} |")
print("\n## The baseline's rate\n\n| Faults in 100 operations | CPU-seconds, geometric mean of all bugs |\n|--:|--:|")
for tried in RATES:
    print(f"| {tried}{' (used above)' if tried == rate else ''} | {mean(baselines[tried], ours):.4f} |")
print("\n## Each tactic\n\n| Search | CPU time on those ten bugs, against the default |\n|---|--:|")
for name, scores in others.items():
    print(f"| {name} | {mean(scores, hardest) / mean(ours, hardest):.2f} |")
