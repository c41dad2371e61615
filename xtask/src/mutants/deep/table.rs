//! Prints what the deep bugs cost each search, as Markdown.

use std::collections::BTreeMap;
use std::ops::AddAssign;

/// What all the searches of one kind spent on one bug.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Cost {
    pub(super) seeds: u64,
    pub(super) cpu_seconds: f64,
    pub(super) catches: u64,
}

impl AddAssign for Cost {
    fn add_assign(&mut self, more: Self) {
        self.seeds += more.seeds;
        self.cpu_seconds += more.cpu_seconds;
        self.catches += more.catches;
    }
}

impl Cost {
    /// The mean seeds and CPU-seconds for one catch. A search without one counts as if its next seed had caught the bug.
    fn mean(&self) -> (u64, f64) {
        let catches = self.catches.max(1);
        (self.seeds / catches, self.cpu_seconds / catches as f64)
    }

    fn cell(&self) -> String {
        match (self.mean(), self.catches) {
            ((seeds, seconds), 0) => format!("missed in {seconds:.0} s and {seeds} seeds"),
            ((seeds, seconds), catches) => format!("{seconds:.2} s, {seeds} seeds ({catches})"),
        }
    }
}

/// The geometric mean, the median and the lowest.
fn spread(mut ratios: Vec<f64>) -> Option<[f64; 3]> {
    ratios.sort_by(f64::total_cmp);
    let (worst, count) = (*ratios.first()?, ratios.len());
    let mean = (ratios.iter().map(|ratio| ratio.ln()).sum::<f64>() / count as f64).exp();
    Some([mean, (ratios[(count - 1) / 2] * ratios[count / 2]).sqrt(), worst])
}

/// Each row has a cost for each of `searches`, and the first of those is the baseline.
pub(super) fn page(searches: &[String], rows: &BTreeMap<String, Vec<Cost>>) -> String {
    let name = |options: &String| match options.trim() {
        "" => "The default".to_owned(),
        options => format!("`{options}`"),
    };
    let names = Vec::from_iter(searches.iter().map(name));
    let mut page =
        format!("| Bug | {} |\n|---|{}\n", names.join(" | "), "--:|".repeat(names.len()));
    for (key, costs) in rows {
        let cells = Vec::from_iter(costs.iter().map(Cost::cell));
        page += &format!("| `{}` | {} |\n", key.replace('|', "\\|"), cells.join(" | "));
    }
    page += "\n| Search | Times less CPU, geometric mean | Median | Worst |\n|---|--:|--:|--:|\n";
    for (index, name) in names.iter().enumerate().skip(1) {
        let ratios = rows.values().map(|costs| costs[0].mean().1 / costs[index].mean().1);
        if let Some([mean, median, worst]) = spread(ratios.collect()) {
            page += &format!("| {name} | {mean:.2} | {median:.2} | {worst:.2} |\n");
        }
    }
    page
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_miss_counts_with_its_time() {
        let cost = |seeds, cpu_seconds, catches| Cost { seeds, cpu_seconds, catches };
        let rows = [
            ("a | b".to_owned(), vec![cost(9_000, 32.0, 0), cost(40, 8.0, 4)]),
            ("shallow".to_owned(), vec![cost(1_500, 2.0, 2), cost(900, 8.0, 2)]),
        ];
        let page = page(&["--search uniform".to_owned(), String::new()], &rows.into());
        for expected in [
            "| `a \\| b` | missed in 32 s and 9000 seeds | 2.00 s, 10 seeds (4) |\n",
            "| The default | 2.00 | 2.00 | 0.25 |\n",
        ] {
            assert!(page.contains(expected), "{expected:?} is not in:\n{page}");
        }
    }
}
