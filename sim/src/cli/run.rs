//! `run`: the search.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use serde_json::json;

use super::args::RunArgs;
use super::{Session, Status};
use crate::case::digest_text;
use crate::console::Progress;
use crate::failure::Failure;
use crate::id::{SeedId, unwrap_pasted};
use crate::search::{Batch, Search, Summary};
use crate::suite::Runnable;
use crate::words::{count, time};
use crate::{About, Error};

const DEFAULT_SEEDS: u64 = 10_000;
const DEFAULT_TIME: Duration = Duration::from_secs(25);

impl Session<'_> {
    pub(super) fn run(&self, args: &RunArgs) -> Result<Status, Error> {
        let began = Instant::now();
        let inquiry = self.inquiry(args.follow_up.out.dir()?, !args.follow_up.no_shrink);
        let mut searches = self.searches(args)?;
        let jobs = args.follow_up.jobs();
        let limit = args.time.or(args.seeds.is_none().then_some(DEFAULT_TIME));
        let mut total = Summary::default();
        for seeds in &searches {
            total.merge(Summary::declaring(self.suite.scenario(&seeds.first.scenario)?.about()));
        }
        let build = &self.suite.build.commit;
        self.tell(format_args!(
            "from seed {}, {}, build {build}",
            args.start,
            count(jobs.get(), "job")
        ));

        let mut failures: Vec<Failure> = Vec::new();
        while !searches.is_empty() && (failures.is_empty() || args.keep_going) {
            // Each scenario gets an equal share of the time that is left.
            let share =
                limit.map(|limit| limit.saturating_sub(began.elapsed()) / searches.len() as u32);
            let deadline = share.and_then(|share| Instant::now().checked_add(share));
            let seeds = searches.remove(0);
            let (name, narrowing) = (seeds.first.scenario.clone(), seeds.narrowing.clone());
            let progress = Progress::new(&name, (seeds.count < u64::MAX).then_some(seeds.count));
            let started = Instant::now();
            let summary = Search { suite: self.suite, seeds, deadline, jobs, supervised: true }
                .run(&progress)?;
            drop(progress);
            self.tell(describe(self.suite.scenario(&name)?.about(), &summary, started.elapsed()));

            let mut followed_up = Vec::new();
            for found in &summary.failures {
                let failure = if followed_up.contains(&&found.invariant) {
                    self.tell(format_args!("FAILED {}   {}", found.id, found.invariant));
                    inquiry.listed(found, &narrowing)
                } else {
                    followed_up.push(&found.invariant);
                    let failure = inquiry.follow_up(found, &narrowing)?;
                    self.tell("");
                    self.tell_failure(&failure);
                    failure
                };
                failures.push(failure);
            }
            total.merge(summary);
        }

        if failures.is_empty() {
            self.tell(format_args!("every invariant held; digest {}", digest_text(total.digest)));
        }
        self.emit(&json!({
            "start": args.start,
            "build": build,
            "seeds": total.seeds,
            "failed": total.failed,
            "excused": total.excused,
            "digest": digest_text(total.digest),
            "operations": total.operations,
            "simulated_seconds": total.simulated_micros as f64 / 1e6,
            "wall_seconds": began.elapsed().as_secs_f64(),
            "faults": total.faults,
            "probes": total.probes,
            "failures": failures,
        }));
        Ok(Status::of(&failures))
    }

    /// The seeds to run for each chosen scenario, with every name and value checked.
    fn searches(&self, args: &RunArgs) -> Result<Vec<Batch>, Error> {
        let bug =
            args.bug.as_deref().map(|name| self.suite.bug(unwrap_pasted(name))).transpose()?;
        let mut scenarios: Vec<&dyn Runnable> = Vec::new();
        for name in args.scenarios.iter().map(|name| unwrap_pasted(name)) {
            if name.parse::<SeedId>().is_ok() {
                return Err(Error::Usage(format!(
                    "`run` takes scenarios; use `replay {name}` for one seed"
                )));
            }
            let scenario = &**self.suite.scenario(name)?;
            if scenarios.iter().all(|chosen| chosen.about().name != scenario.about().name) {
                scenarios.push(scenario);
            }
        }
        if scenarios.is_empty() {
            let all = self.suite.scenarios.iter().map(|scenario| &**scenario);
            scenarios.extend(all.filter(|scenario| bug.is_none_or(|bug| scenario.has_bug(bug))));
        }
        let unbounded = if args.time.is_some() { u64::MAX } else { DEFAULT_SEEDS };
        let mut searches = Vec::new();
        for (scenario, narrowing) in scenarios.iter().zip(args.narrow.for_each(&scenarios)?) {
            let (name, bug) = (scenario.about().name.into(), bug.map(|bug| bug.name().into()));
            let first = SeedId { scenario: name, seed: args.start, bug };
            self.suite.subject(&first)?.scenario.plan(args.start, &narrowing)?;
            searches.push(Batch {
                first,
                count: args.seeds.map_or(unbounded, u64::from),
                narrowing,
                keep_going: args.keep_going,
                rerun_first: if args.check_determinism { u64::MAX } else { 1 },
            });
        }
        Ok(searches)
    }
}

fn describe(about: &About, summary: &Summary, wall: Duration) -> String {
    let Summary { seeds, failed, excused, operations, .. } = summary;
    let mut text = format!(
        "{}: {} in {}, {failed} failed, {excused} excused; {operations} operations, {} faults, {} simulated",
        about.name,
        count(*seeds, "seed"),
        time(wall),
        summary.faults.values().sum::<u64>(),
        time(Duration::from_micros(summary.simulated_micros)),
    );
    let never = |what: &str, counts: &BTreeMap<String, u64>| {
        let names: Vec<&str> =
            counts.iter().filter(|(_, n)| **n == 0).map(|(name, _)| &**name).collect();
        if names.is_empty() { String::new() } else { format!("\n  {what}: {}", names.join(", ")) }
    };
    if *failed == 0 {
        for (probe, words) in about.shares.iter().filter(|_| *seeds > 0) {
            let hits = summary.probes.get(probe.name()).copied().unwrap_or_default();
            text += &format!("\n  in {:.1}% of seeds {words}", 100.0 * hits as f64 / *seeds as f64);
        }
        text += &never("faults never fired", &summary.faults);
        text += &never("probes never reached", &summary.probes);
    }
    text
}
