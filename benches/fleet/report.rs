//! Collects each run's figures, and prints their medians.

use std::{collections::BTreeMap, fmt::Write};

#[derive(Clone, Copy)]
pub enum Target {
    AtMost(f64),
    AtLeast(f64),
    /// For a count, where noise excuses nothing: the worst run is judged, not the median.
    NeverOver(f64),
    /// At most this many times Karpenter's median.
    TimesKarpenter(f64),
    None,
}

#[derive(Default)]
pub struct Report {
    figures: Vec<(String, Target, Vec<f64>)>,
    karpenters: BTreeMap<String, Vec<f64>>,
    /// In milliseconds, over all runs: the fleet's, then the polling baseline's.
    pub lags: [Vec<f64>; 2],
}

pub fn quantile(values: &[f64], fraction: f64) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[((sorted.len() - 1) as f64 * fraction).round() as usize]
}

fn number(value: f64) -> String {
    format!(
        "{value:.*}",
        if value >= 100.0 || value.fract() == 0.0 {
            0
        } else if value >= 10.0 {
            1
        } else {
            2
        }
    )
}

impl Report {
    pub fn add(&mut self, name: &str, value: f64, target: Target) {
        eprintln!("  {name}: {}", number(value));
        match self.figures.iter_mut().find(|(known, ..)| known == name) {
            Some((.., values)) => values.push(value),
            None => self.figures.push((name.into(), target, vec![value])),
        }
    }

    /// The real Karpenter's value for one of our figures.
    pub fn add_karpenters(&mut self, name: &str, value: f64) {
        eprintln!("  {name}, Karpenter: {}", number(value));
        self.karpenters.entry(name.into()).or_default().push(value);
    }

    pub fn table(&self) -> String {
        let mut table =
            String::from("| Figure | Median | Range | Karpenter | Target | Met |\n|---|---|---|---|---|---|\n");
        for (name, target, values) in &self.figures {
            let [least, median, most] = [0.0, 0.5, 1.0].map(|fraction| quantile(values, fraction));
            let verdict = |met| if met { "yes" } else { "**no**" };
            let karpenters = self.karpenters.get(name).map(|values| quantile(values, 0.5));
            let (target, met) = match *target {
                Target::AtMost(limit) => (format!("at most {limit}"), verdict(median <= limit)),
                Target::AtLeast(limit) => (format!("at least {limit}"), verdict(median >= limit)),
                Target::NeverOver(limit) => (format!("never over {limit}"), verdict(most <= limit)),
                Target::TimesKarpenter(times) => (
                    format!("at most {times} times Karpenter's"),
                    karpenters.map_or("", |karpenters| verdict(median <= times * karpenters)),
                ),
                Target::None => (String::new(), ""),
            };
            let _ = writeln!(
                table,
                "| {name} | {} | {} to {} | {} | {target} | {met} |",
                number(median),
                number(least),
                number(most),
                karpenters.map(number).unwrap_or_default()
            );
        }
        table
    }

    /// The share of claims released within a given lag, on a logarithmic scale from 10 ms to 10 s.
    pub fn plot(&self) -> Option<String> {
        self.lags[1].first()?;
        let x = |lag: f64| 60.0 + (lag.clamp(10.0, 10_000.0).log10() - 1.0) * 180.0;
        let y = |percent: u32| 270 - percent * 12 / 5;
        let mut svg = String::from(
            "<svg xmlns='http://www.w3.org/2000/svg' width='640' height='320' font-family='sans-serif' font-size='13' text-anchor='middle'>\n\
             <rect width='640' height='320' fill='white'/><text x='330' y='18'>Share of claims released</text>\n\
             <text x='330' y='310'>Time since EC2 reported terminated</text>\n",
        );
        for (lag, label) in [(10.0, "10 ms"), (100.0, "100 ms"), (1000.0, "1 s"), (10_000.0, "10 s")] {
            let _ = writeln!(svg, "<path d='M{0} 30V270' stroke='#ddd'/><text x='{0}' y='288'>{label}</text>", x(lag));
        }
        for percent in [0, 50, 100] {
            let _ = writeln!(
                svg,
                "<path d='M60 {}H600' stroke='#ddd'/><text x='35' y='{}'>{percent}%</text>",
                y(percent),
                y(percent) + 4
            );
        }
        for (lags, (name, colour)) in
            self.lags.iter().zip([("With events", "#0b6bcb"), ("Polling baseline", "#c2410c")])
        {
            let points: String = (0..=100)
                .map(|percent| format!("{:.0},{} ", x(quantile(lags, f64::from(percent) / 100.0)), y(percent)))
                .collect();
            let _ = writeln!(svg, "<polyline points='{points}' fill='none' stroke='{colour}' stroke-width='2'/>");
            let _ = writeln!(
                svg,
                "<text x='{:.0}' y='90' fill='{colour}' text-anchor='end'>{name}</text>",
                x(quantile(lags, 0.75)) - 10.0
            );
        }
        Some(svg + "</svg>\n")
    }
}
