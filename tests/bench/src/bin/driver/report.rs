//! Medians, ranges and ratios, as a Markdown table.

use crate::contender::{Contender, Receive, Role};

/// Something that one run measured.
pub struct Figure {
    pub heading: &'static str,
    pub decimals: usize,
    /// Picks the better of two, where a ratio to the peers means something.
    pub better: Option<fn(f64, f64) -> f64>,
    pub value: f64,
}

impl Figure {
    pub fn plain(heading: &'static str, decimals: usize, value: f64) -> Self {
        Self { heading, decimals, better: None, value }
    }

    pub fn cost(heading: &'static str, decimals: usize, value: f64) -> Self {
        Self { heading, decimals, better: Some(f64::min), value }
    }
}

/// One consumer's runs of one case.
pub struct Row {
    pub contender: Contender,
    pub runs: Vec<Vec<Figure>>,
}

impl Row {
    fn column(&self, column: usize) -> impl Iterator<Item = f64> {
        self.runs.iter().map(move |run| run[column].value)
    }

    fn median(&self, column: usize) -> f64 {
        spread(self.column(column))[1]
    }

    fn cell(&self, column: usize) -> String {
        cell(self.column(column), self.runs[0][column].decimals)
    }
}

/// The least, the median and the most.
fn spread(values: impl Iterator<Item = f64>) -> [f64; 3] {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    let last = values.len() - 1;
    [values[0], values[last / 2].midpoint(values[last.div_ceil(2)]), values[last]]
}

/// The median, with the range if there is one.
pub fn cell(values: impl Iterator<Item = f64>, decimals: usize) -> String {
    match spread(values).map(|value| format!("{value:.decimals$}")) {
        [least, median, most] if least == most => median,
        [least, median, most] => format!("{median} ({least} to {most})"),
    }
}

/// It ends with the ratios of ours to the others that receive in the same way.
pub fn table(title: &str, rows: &[Row]) -> String {
    let figures = &rows[0].runs[0];
    let line = |name: &str, cell: &dyn Fn(usize) -> String| {
        let cells = Vec::from_iter((0..figures.len()).map(cell));
        format!("| {name} | {} |\n", cells.join(" | "))
    };
    let mut text = format!("\n## {title}, median of {}\n\n", rows[0].runs.len());
    text += &line("Consumer", &|column| figures[column].heading.to_owned());
    text += &line("---", &|_| "---".to_owned());
    text.extend(rows.iter().map(|row| line(&row.contender.name, &|column| row.cell(column))));
    for ours in rows.iter().filter(|row| row.contender.role == Role::Ours) {
        let receive = ours.contender.receive;
        let comparisons: &[_] = match receive {
            Receive::Pull => {
                &[("Ours ÷ the best peer", Role::Peer), ("Ours ÷ the floor", Role::Floor)]
            }
            Receive::Pop => {
                &[("By POP, ours ÷ Java", Role::Peer), ("By POP, ours ÷ the floor", Role::Floor)]
            }
            Receive::Grpc => &[("Over gRPC, ours ÷ the best peer", Role::Peer)],
        };
        for &(name, role) in comparisons {
            let is_match =
                |row: &&Row| (row.contender.role, row.contender.receive) == (role, receive);
            let others = || rows.iter().filter(is_match);
            let ratio = |column: usize| {
                let best =
                    others().map(|row| row.median(column)).reduce(figures[column].better?)?;
                Some(format!("{:.3}", ours.median(column) / best))
            };
            if others().next().is_some() {
                text += &line(name, &|column| ratio(column).unwrap_or_default());
            }
        }
    }
    text
}
