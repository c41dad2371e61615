//! Collects the clues against each function that the failing run went through.

use std::collections::{BTreeMap, BTreeSet};

use super::clues::{Clue, Clues};
use super::spectrum::Spectrum;
use super::wording::{Words, decisions, quotes};
use crate::Invariant;
use crate::explain::graph::sending_of;
use crate::explain::leads::{Lead, Leads};
use crate::explain::source::{Place, Sources};
use crate::explain::stuck::StuckTask;
use crate::explain::threads;
use crate::record::{Event, EventId, PollId};
use crate::run::Outcome;

/// Each further event of a lead, frame of a violation, or stuck task counts this much of the last.
const FADING: f32 = 0.65;
/// Relevance is raised to this power, so that only the polls next to a lost write count.
const LOSS_SHARPNESS: i32 = 4;
/// The words of the first few events of these leads describe the failure.
const TELLING_LEADS: [Lead; 5] =
    [Lead::Error, Lead::Fault, Lead::Loss, Lead::Promise, Lead::Subject];
const TELLING_EVENTS: usize = 2;
const NEAR_LEADS: [(Clue, Lead); 3] = [
    (Clue::NearWrite, Lead::Write),
    (Clue::NearError, Lead::Error),
    (Clue::NearParting, Lead::Parting),
];

/// All that is known about a failure.
pub(in crate::explain) struct Facts<'a> {
    /// The failing run, with stacks.
    pub(in crate::explain) run: &'a Outcome,
    pub(in crate::explain) leads: &'a Leads,
    pub(in crate::explain) stuck: &'a [StuckTask],
    pub(in crate::explain) spectrum: Option<&'a Spectrum>,
    pub(in crate::explain) sources: &'a Sources,
    /// The name of the scenario, if the trial is one.
    pub(in crate::explain) scenario: &'a str,
}

pub(super) struct Function {
    /// The function's most telling line.
    pub(super) place: Place,
    interest: f32,
    pub(super) clues: Clues,
    pub(super) callers: BTreeSet<(String, String)>,
}

/// The functions, by file and name.
#[derive(Default)]
struct Functions(BTreeMap<(String, String), Function>);

impl Functions {
    /// The function round `place`. It is shown by the line with the greatest `interest`.
    fn at(&mut self, place: &Place, interest: f32) -> &mut Function {
        let new = || Function {
            place: place.clone(),
            interest,
            clues: Clues::default(),
            callers: BTreeSet::new(),
        };
        let function =
            self.0.entry((place.file.clone(), place.function.clone())).or_insert_with(new);
        if interest > function.interest {
            function.place.line = place.line;
            function.interest = interest;
        }
        function
    }
}

pub(super) fn gather(facts: &Facts<'_>) -> Vec<Function> {
    let mut functions = Functions::default();
    facts.add_callers(&mut functions);
    facts.add_stacks(&mut functions);
    if let Some(spectrum) = facts.spectrum {
        facts.add_lines(spectrum, &mut functions);
        facts.add_computations(spectrum, &mut functions);
    }
    let mut functions = Vec::from_iter(functions.0.into_values());
    facts.add_source_text(&mut functions);
    if facts.spectrum.is_some() {
        super::structure::add(facts, &mut functions);
    }
    for file in functions.chunk_by_mut(|a, b| a.place.file == b.place.file) {
        Clues::share(&mut Vec::from_iter(file.iter_mut().map(|function| &mut function.clues)));
    }
    functions
}

impl Facts<'_> {
    /// The event as its caller made it. A service's own event has none of the caller's frames.
    fn call(&self, id: EventId) -> &Event {
        &self.run.record[sending_of(&self.run.record, id).unwrap_or(id)]
    }

    /// Without line tables, only the line of the call itself is known.
    fn frames(&self, event: &Event) -> Vec<Place> {
        let frames = event.origin.stack().map(|stack| self.sources.own_frames(stack));
        let site = event.origin.site().and_then(|site| self.sources.own_site(site));
        frames.filter(|frames| !frames.is_empty()).unwrap_or_else(|| Vec::from_iter(site))
    }

    fn add_callers(&self, functions: &mut Functions) {
        let record = &self.run.record;
        let wakeups = record.polls.iter().filter_map(|poll| poll.woken_by.as_ref()?.stack.as_ref());
        for stack in record.events.iter().filter_map(|event| event.origin.stack()).chain(wakeups) {
            let frames = self.sources.own_frames(stack);
            for (depth, place) in frames.iter().enumerate() {
                let caller = frames.get(depth + 1).filter(|c| self.sources.is_under_test(&c.file));
                let caller = caller.map(|caller| (caller.file.clone(), caller.function.clone()));
                functions.at(place, 0.0).callers.extend(caller);
            }
        }
    }

    fn add_stacks(&self, functions: &mut Functions) {
        let fading = || std::iter::successors(Some(1.0), |strength| Some(strength * FADING));
        for (lead, events) in self.leads.all() {
            for (id, strength) in events.iter().zip(fading()) {
                for (place, inner) in self.frames(self.call(*id)).iter().zip(fading()) {
                    let is_decisive = matches!(lead, Lead::Violation | Lead::Loss | Lead::Promise);
                    let interest = if is_decisive { 2.0 } else { 1.0 } + strength;
                    let Function { clues, callers, .. } = functions.at(place, interest);
                    // A helper that many paths go through is on many stacks, whoever is at fault.
                    let strength = strength / callers.len().max(1) as f32;
                    clues.add(Clue::OnChain, strength);
                    // A test is below every call, and one that raises a violation has only noticed it.
                    let is_test = !self.sources.is_under_test(&place.file);
                    let is_check =
                        is_test && self.run.invariant() != Some(Invariant::NO_PANIC.name());
                    match lead {
                        Lead::Violation if !is_check => clues.add(Clue::RaisedViolation, inner),
                        Lead::Early if !is_test => clues.add(Clue::Hasty, strength),
                        Lead::Fault => clues.add(Clue::MetFault, strength),
                        Lead::Loss if !is_test || inner == 1.0 => {
                            clues.add(Clue::NearLoss, strength)
                        }
                        _ => {}
                    }
                }
            }
        }
        for (thread, strength) in threads::busy(&self.run.record, self.sources).iter().zip(fading())
        {
            for place in &thread.places {
                functions.at(place, 2.0 * strength).clues.add(Clue::Stuck, strength);
            }
        }
        for (task, strength) in self.stuck.iter().zip(fading()) {
            for place in task.places.iter().chain(&task.inner_waits) {
                functions.at(place, 2.0 * strength).clues.add(Clue::Stuck, strength);
            }
        }
    }

    /// The polls that made the violation or the write that is one, the lost write, and the promise.
    fn decisive_polls(&self) -> Vec<PollId> {
        let first = |lead| self.leads.events(lead).first().copied();
        let poll = |id: Option<EventId>| self.run.record[id?].poll;
        let write = first(Lead::Write).filter(|id| poll(Some(*id)) == poll(first(Lead::Violation)));
        let events = [first(Lead::Violation), write, first(Lead::Loss), first(Lead::Promise)];
        events.into_iter().flatten().filter_map(|id| self.call(id).poll).collect()
    }

    fn add_lines(&self, spectrum: &Spectrum, functions: &mut Functions) {
        let coverage = &spectrum.0;
        let places =
            Vec::from_iter(coverage.lines.iter().map(|(path, n)| self.sources.place(path, *n)));
        // A line outside every function belongs to a derived or a declared item.
        let is_code = |place: &Place| !place.function.is_empty() || !self.sources.can_read(place);
        for (place, score) in places.iter().zip(spectrum.scores()).filter(|(p, _)| is_code(p)) {
            let decides = self.sources.line(place).is_some_and(|line| decisions(&line) > 0);
            let interest = score.contrast + if decides { 0.2 } else { 0.0 };
            let clues = &mut functions.at(place, interest).clues;
            clues.add(Clue::Contrast, score.contrast.powi(2));
            clues.add(Clue::Rarity, score.rarity.ln());
            clues.add(Clue::InEveryFailure, f32::from(score.in_every_failure));
        }
        let decisive = self.decisive_polls();
        let mut seen = BTreeSet::new();
        let has_loss = !self.leads.events(Lead::Loss).is_empty();
        let totals = coverage.by_poll.keys().map(|poll| self.leads.total(*poll));
        let closest = totals.fold(f32::EPSILON, f32::max);
        for (number, (poll, lines)) in coverage.by_poll.iter().enumerate() {
            let closeness = self.leads.total(*poll) / closest;
            let near = NEAR_LEADS.map(|(clue, lead)| (clue, self.leads.relevance_to(lead, *poll)));
            let near_loss = self.leads.relevance_to(Lead::Loss, *poll).powi(LOSS_SHARPNESS);
            // Where a write was lost, the answer only shows that.
            let answered =
                if has_loss { 0.0 } else { self.leads.relevance_to(Lead::Answer, *poll) };
            for place in lines.iter().map(|line| &places[*line]).filter(|place| is_code(place)) {
                let clues = &mut functions.at(place, 0.0).clues;
                clues.add(Clue::NearLoss, near_loss);
                clues.add(Clue::Answered, answered);
                clues.add(Clue::Central, closeness * clues.strength(Clue::InEveryFailure));
                near.iter().for_each(|(clue, relevance)| clues.add(*clue, *relevance));
                clues.add(Clue::InDecisivePoll, f32::from(decisive.contains(poll)));
                if seen.insert((&place.file, &place.function)) {
                    clues.add(Clue::RanLate, number as f32 / coverage.by_poll.len() as f32);
                }
            }
        }
    }

    /// A decision leaves no event of its own. It was taken by code that ran where its result first
    /// appears, and that does not run all the time.
    fn add_computations(&self, spectrum: &Spectrum, functions: &mut Functions) {
        let coverage = &spectrum.0;
        let mut polls_of_line = BTreeMap::<usize, f32>::new();
        coverage
            .by_poll
            .values()
            .flatten()
            .for_each(|line| *polls_of_line.entry(*line).or_default() += 1.0);
        let sources =
            [Lead::Origin, Lead::Early].into_iter().flat_map(|lead| self.leads.events(lead));
        let polls = sources.filter_map(|id| self.call(*id).poll);
        for line in polls.filter_map(|poll| coverage.by_poll.get(&poll)).flatten() {
            let (path, number) = &coverage.lines[*line];
            let place = self.sources.place(path, *number);
            if !place.function.is_empty() {
                functions
                    .at(&place, 0.0)
                    .clues
                    .add(Clue::Computed, polls_of_line[line].sqrt().recip());
            }
        }
    }

    /// `functions` must be in the order of their files.
    fn add_source_text(&self, functions: &mut [Function]) {
        let (record, Some(violation)) = (&self.run.record, &self.run.violation) else { return };
        let texts = |lead| self.leads.events(lead).iter().map(|id| record.text(&record[*id]));
        let events =
            Vec::from_iter(TELLING_LEADS.iter().flat_map(|lead| texts(*lead).take(TELLING_EVENTS)));
        let said =
            texts(Lead::Error).fold(violation.message.clone(), |all, error| all + "\n" + &error);
        let message = violation.message.as_str();
        let invariant = violation.invariant;
        let named = Words::of([message, invariant.name()]);
        let described = Words::of([message, invariant.name(), invariant.promise()]);

        let code = Vec::from_iter(functions.iter().map(|f| self.sources.function_text(&f.place)));
        let words =
            Vec::from_iter(code.iter().map(|lines| Words::of(lines.iter().map(String::as_str))));
        for ((function, code), shared) in
            functions.iter_mut().zip(&code).zip(described.matches(&words))
        {
            let decisions: usize = code.iter().map(|line| decisions(line)).sum();
            if self.spectrum.is_none() {
                function.clues.add(Clue::Decisions, (decisions as f32).ln_1p());
            }
            function.clues.add(Clue::SharesWords, shared);
            function.clues.add(Clue::WroteMessage, f32::from(quotes(&said, code)));
        }

        let mut files = Vec::from_iter(functions.chunk_by_mut(|a, b| a.place.file == b.place.file));
        let words = Vec::from_iter(files.iter().map(|file| {
            Words::of(self.sources.all_functions_text(&file[0].place).iter().map(String::as_str))
        }));
        let by_events = Words::of(events.iter().map(String::as_str)).matches(&words);
        for ((file, shared), by_events) in
            files.iter_mut().zip(described.matches(&words)).zip(by_events)
        {
            let place = &file[0].place;
            let size = file.len() as f32;
            let is_named = named.overlaps(&Words::of([place.path_in_crate()]));
            let in_test = !self.sources.is_under_test(&place.file);
            for Function { clues, .. } in file.iter_mut() {
                if self.spectrum.is_none() {
                    clues.add(Clue::FileSharesWords, shared);
                }
                clues.add(Clue::FileSharesEventWords, by_events);
                clues.add(Clue::PathNamed, f32::from(is_named));
                clues.add(Clue::FileSize, size.ln());
                clues.add(Clue::InTest, f32::from(in_test));
            }
        }
    }
}
