//! Medians and ratios, as a Markdown table.

use crate::contender::Contender;
use crate::measure::Sample;
use crate::workload::Case;

/// One consumer's runs of one case.
pub struct Row {
    name: &'static str,
    is_peer: bool,
    messages: u64,
    pub samples: Vec<Sample>,
}

type Figure = fn(&Sample) -> f64;

impl Row {
    pub fn new(contender: &Contender, case: &Case) -> Self {
        let Contender { name, is_peer, .. } = *contender;
        Self { name, is_peer, messages: contender.messages(case), samples: Vec::new() }
    }

    fn sorted(&self, figure: Figure) -> Vec<f64> {
        let mut values: Vec<_> = self.samples.iter().map(figure).collect();
        values.sort_by(f64::total_cmp);
        values
    }

    fn median(&self, figure: Figure) -> f64 {
        let values = self.sorted(figure);
        values[(values.len() - 1) / 2].midpoint(values[values.len() / 2])
    }

    fn cells(&self, case: &Case) -> Vec<(&'static str, String)> {
        let rates = self.sorted(|sample| sample.rate);
        let duplicates: u64 = self.samples.iter().map(|sample| sample.duplicates).sum();
        let mut cells = vec![
            ("Consumer", self.name.to_owned()),
            ("Messages", self.messages.to_string()),
            ("A second", format!("{:.0}", self.median(|sample| sample.rate))),
            ("Range", format!("{:.0} to {:.0}", rates[0], rates[rates.len() - 1])),
            ("CPU µs each", format!("{:.2}", self.median(|sample| sample.cpu_micros))),
            ("Peak MiB", format!("{:.0}", self.median(|sample| sample.peak_mib))),
            ("First after", format!("{:.2} s", self.median(|sample| sample.first_seconds))),
            ("Duplicates", duplicates.to_string()),
        ];
        if let Some(calls) = case.concurrency {
            let share = self.median(|sample| sample.busy_calls) / f64::from(calls);
            cells.push(("Calls busy", format!("{:.1}%", share * 100.0)));
        }
        cells
    }
}

/// The first row is ours.
pub fn table(case: &Case, rows: &[Row]) -> String {
    let rows_of_cells: Vec<_> = rows.iter().map(|row| row.cells(case)).collect();
    let headings: Vec<_> = rows_of_cells[0].iter().map(|(heading, _)| *heading).collect();
    let mut lines = vec![headings.clone(), vec!["---"; headings.len()]];
    lines.extend(rows_of_cells.iter().map(|row| row.iter().map(|(_, cell)| &**cell).collect()));

    let width = |column: usize| lines.iter().map(|line| line[column].chars().count()).max();
    let mut text = format!("\n## {} (median of {})\n\n", case.name, rows[0].samples.len());
    for line in &lines {
        for (column, cell) in line.iter().enumerate() {
            text += &format!("| {cell:0$} ", width(column).unwrap_or(0));
        }
        text += "|\n";
    }
    text + &format!(
        "\nAs a multiple of the best peer in each: rate {:.2}, CPU {:.3}, memory {:.3}.",
        against_best(rows, |sample| sample.rate, f64::max),
        against_best(rows, |sample| sample.cpu_micros, f64::min),
        against_best(rows, |sample| sample.peak_mib, f64::min),
    )
}

fn against_best(rows: &[Row], figure: Figure, better: fn(f64, f64) -> f64) -> f64 {
    let peers = rows.iter().filter(|row| row.is_peer).map(|row| row.median(figure));
    rows[0].median(figure) / peers.reduce(better).unwrap_or(f64::NAN)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::workload::Workload;

    fn row(is_peer: bool, rates: &[f64], cpu_micros: f64) -> Row {
        let sample = |&rate| Sample {
            rate,
            cpu_micros,
            peak_mib: 1.0,
            first_seconds: 0.0,
            busy_calls: 0.0,
            duplicates: 0,
        };
        Row { name: "any", is_peer, messages: 100, samples: rates.iter().map(sample).collect() }
    }

    #[test]
    fn each_ratio_is_against_the_peer_with_the_best_median_of_that_figure() {
        let ours = row(false, &[900.0, 100.0, 600.0], 1.0);
        let fast = row(true, &[100.0, 300.0], 10.0);
        let frugal = row(true, &[50.0, 5000.0, 60.0], 4.0);
        let text = table(&Workload::Backlog.cases()[0], &[ours, fast, frugal]);
        assert!(text.ends_with("rate 3.00, CPU 0.250, memory 1.000."), "{text}");
    }
}
