//! Draws figures over time as SVG. Lines differ in their dashes as well as their colours.

use std::{fmt::Write, time::Duration};

use berth_protocol::time::Timestamp;
use maud::{Markup, html};

use crate::widgets::moment;

const WIDTH: f64 = 1000.0;
const HEIGHT: f64 = 100.0;

pub struct Series<'a> {
    pub label: &'a str,
    /// Oldest first.
    pub points: Vec<(Timestamp, f64)>,
}

pub struct Chart<'a> {
    pub title: &'a str,
    pub from: Timestamp,
    pub to: Timestamp,
    /// The axis goes at least this high.
    pub top: f64,
    /// Points that are further apart are not joined.
    pub longest_step: Duration,
    pub show: fn(f64) -> String,
    /// At most three.
    pub series: Vec<Series<'a>>,
}

impl Chart<'_> {
    /// The line, and the area under it.
    fn paths(&self, series: &Series, top: f64) -> (String, String) {
        let span = self.to.since(self.from).as_secs_f64().max(1.0);
        let place = |(at, value): &(Timestamp, f64)| {
            (at.since(self.from).as_secs_f64() / span * WIDTH, HEIGHT - value / top * HEIGHT)
        };
        let (mut line, mut area) = (String::new(), String::new());
        for stretch in series.points.chunk_by(|one, next| next.0.since(one.0) <= self.longest_step) {
            let mut corners = String::new();
            for (x, y) in stretch.iter().map(place) {
                let _ = write!(corners, " {x:.0},{y:.0}");
            }
            // A lone point would not be seen.
            let _ = write!(line, "M{corners}{}", if stretch.len() == 1 { "m-10,0h20" } else { "" });
            let _ = write!(area, "M{:.0},{HEIGHT}{corners}V{HEIGHT}z", place(&stretch[0]).0);
        }
        (line, area)
    }

    pub fn render(&self) -> Markup {
        let peak = |series: &Series| series.points.iter().map(|(_, value)| *value).fold(0.0, f64::max);
        let top = self.series.iter().map(peak).fold(self.top, f64::max);
        html! {
            figure.chart {
                figcaption {
                    b { (self.title) }
                    @for (number, series) in self.series.iter().enumerate() {
                        span.legend {
                            svg viewBox="0 0 20 6" aria-hidden="true" { path class={ "line s" (number) } d="M0,3h20" {} }
                            (series.label) " " (series.points.last().map_or("–".into(), |(_, last)| (self.show)(*last)))
                            @if number == 0 { span.faint { " (peak " ((self.show)(peak(series))) ")" } }
                        }
                    }
                }
                .axis { ((self.show)(top)) }
                svg.plot viewBox={ "0 0 " (WIDTH) " " (HEIGHT) } preserveAspectRatio="none" role="img" aria-label={ (self.title) " over time" } {
                    path.grid d={ "M0,0H" (WIDTH) "M0," (HEIGHT / 2.0) "H" (WIDTH) "M0," (HEIGHT) "H" (WIDTH) } {}
                    @for (number, series) in self.series.iter().enumerate() {
                        @let (line, area) = self.paths(series, top);
                        @if number == 0 { path.area d=(area) {} }
                        path class={ "line s" (number) } d=(line) {}
                    }
                }
                .axis { (moment(self.from)) (moment(self.to)) }
            }
        }
    }
}
