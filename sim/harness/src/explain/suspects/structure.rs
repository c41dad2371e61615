//! The clues that come from the shape of the source: what a function compares, what it calls, and
//! what its file says that it is for.

use std::collections::{BTreeMap, BTreeSet};

use super::clues::Clue;
use super::evidence::{Facts, Function};
use super::wording::Words;

const COMPARISONS: [&str; 6] = [".min(", ".max(", " < ", " > ", " <= ", " >= "];

/// `functions` must be in the order of their files.
pub(super) fn add(facts: &Facts<'_>, functions: &mut [Function]) {
    let code_of = |function: &Function| {
        let mut lines = facts.sources.function_text(&function.place);
        lines.retain(|line| !line.starts_with("//"));
        Vec::from_iter(lines).join(" ")
    };
    let code = Vec::from_iter(functions.iter().map(code_of));
    let scenario = Words::of([facts.scenario]);
    for (Function { place, clues, callers, .. }, code) in functions.iter_mut().zip(&code) {
        let comparisons: usize = COMPARISONS.iter().map(|sign| code.matches(sign).count()).sum();
        clues.add(Clue::Comparisons, (comparisons as f32).ln_1p());
        clues.add(Clue::IsAsync, f32::from(code.contains("async fn")));
        clues.add(Clue::Callers, (callers.len() as f32).ln_1p());
        let is_named = scenario.overlaps(&Words::of([place.path_in_crate()]));
        clues.add(Clue::ScenarioNamed, f32::from(is_named));
    }
    add_calls(facts, functions, &code);
    add_headers(facts, functions);
}

/// The names that stand before a parenthesis.
fn called_names(code: &str) -> BTreeSet<&str> {
    let is_break = |c: char| !c.is_alphanumeric() && c != '_';
    let names = code.rsplit('(').skip(1).filter_map(|before| before.rsplit(is_break).next());
    names.filter(|name| !name.is_empty()).collect()
}

/// A call is matched by name alone, so its strength is divided among the functions of that name.
fn add_calls(facts: &Facts<'_>, functions: &mut [Function], code: &[String]) {
    let is_under_test = |index: &usize| facts.sources.is_under_test(&functions[*index].place.file);
    let tested = Vec::from_iter((0..functions.len()).filter(is_under_test));
    let mut by_name = BTreeMap::<String, Vec<usize>>::new();
    for index in &tested {
        let name = functions[*index].place.function.rsplit("::").next().unwrap_or_default();
        by_name.entry(name.to_owned()).or_default().push(*index);
    }
    for caller in tested {
        for named in called_names(&code[caller]).into_iter().filter_map(|name| by_name.get(name)) {
            let callees = Vec::from_iter(named.iter().copied().filter(|callee| *callee != caller));
            let share = (callees.len() as f32).recip();
            for callee in callees {
                let on_chain = functions[caller].clues.strength(Clue::OnChain);
                let is_decisive = functions[callee].clues.strength(Clue::InDecisivePoll);
                functions[callee].clues.add(Clue::CalledFromChain, on_chain * share);
                functions[caller].clues.add(Clue::CallsDecisive, is_decisive * share);
            }
        }
    }
}

fn add_headers(facts: &Facts<'_>, functions: &mut [Function]) {
    let Some(violation) = &facts.run.violation else { return };
    let invariant = violation.invariant;
    let described = Words::of([violation.message.as_str(), invariant.name(), invariant.promise()]);
    let files = Vec::from_iter(functions.chunk_by_mut(|a, b| a.place.file == b.place.file));
    let header =
        |file: &&mut [Function]| Words::of([facts.sources.header(&file[0].place).as_str()]);
    let shared = described.matches(&Vec::from_iter(files.iter().map(header)));
    for (file, shared) in files.into_iter().zip(shared) {
        file.iter_mut().for_each(|function| function.clues.add(Clue::HeaderSharesWords, shared));
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_name_is_called_only_if_a_parenthesis_follows_it() {
        let found = super::called_names("let (a, b) = self.index.is_durable(Ts::from_é(n)); last");
        assert_eq!(Vec::from_iter(found), ["from_é", "is_durable"]);
    }
}
