//! The page's chart, in SVG. It has its own background, so it reads the same on any page.

use super::table;

const WIDTH: f64 = 860.0;
const HEIGHT: f64 = 400.0;
const LEFT: f64 = 56.0;
const RIGHT: f64 = WIDTH - 20.0;
const TOP: f64 = 110.0;
const BOTTOM: f64 = HEIGHT - 44.0;

const INK: &str = "#1f2328";
const FAINT_INK: &str = "#59636e";
/// Three greys for the peers, and two colours that the colour-blind can tell apart.
const COLOURS: [&str; 5] = ["#c4cad1", "#8f99a4", "#515a64", "#0969da", "#e8830c"];

/// One contender's speed at each size, where 1 is the faster MPI's.
pub struct Series {
    pub label: &'static str,
    pub speeds: Vec<f64>,
}

fn faint() -> String {
    format!(r#"font-size="13" fill="{FAINT_INK}""#)
}

/// The background, the titles, and a legend of labels and colours.
fn head<'a>(
    title: &str,
    subtitle: &str,
    legend: impl Iterator<Item = (&'a str, &'a str)>,
) -> String {
    let mut svg = format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" width="{WIDTH}" role="img"
 font-family="Helvetica, Arial, sans-serif" fill="{INK}">
<title>{title}</title>
<rect x="0.5" y="0.5" width="{}" height="{}" rx="8" fill="#fff" stroke="#d1d9e0"/>
"##,
        WIDTH - 1.0,
        HEIGHT - 1.0
    );
    svg += &text(20.0, 32.0, r#"font-size="18" font-weight="bold""#, title);
    svg += &text(20.0, 53.0, &faint(), subtitle);
    let mut x = 20.0;
    for (label, colour) in legend {
        svg += &bar(x, 70.0, 12.0, 12.0, colour);
        svg += &text(x + 17.0, 81.0, r#"font-size="13""#, label);
        x += 44.0 + 7.0 * label.len() as f64;
    }
    svg
}

fn grid_line(y: f64, label: &str) -> String {
    let style = format!(r#"{} text-anchor="end""#, faint());
    line(y, r##"stroke="#e6eaef""##) + &text(LEFT - 8.0, y + 4.0, &style, label)
}

pub fn speeds(sizes: &[usize], series: &[Series; 5], hardware: &str) -> String {
    let mut svg = head(
        "All-reduce between 2 processes: speed as a multiple of the faster MPI",
        &format!(
            "Higher is better. Sum of f32, written before each call and read after it; {hardware}."
        ),
        series.iter().map(|series| series.label).zip(COLOURS),
    );

    let highest = series.iter().flat_map(|series| &series.speeds).fold(1.0, |a, &b| b.max(a));
    let y = |speed: f64| BOTTOM - speed / highest * (BOTTOM - TOP);
    let step = [1, 2, 5, 10, 20, 50].into_iter().find(|&step| highest <= 7.0 * f64::from(step));
    for tick in (0..=highest as u32).step_by(step.unwrap_or(100) as usize) {
        svg += &grid_line(y(tick.into()), &format!("{tick}×"));
    }
    svg += &line(y(1.0), &format!(r#"stroke="{FAINT_INK}" stroke-dasharray="3 3""#));

    let group_width = (RIGHT - LEFT) / sizes.len() as f64;
    let bar_width = group_width / (series.len() as f64 + 0.7);
    for (group, &size) in sizes.iter().enumerate() {
        let centre = LEFT + (group as f64 + 0.5) * group_width;
        let style = r#"font-size="14" text-anchor="middle""#;
        svg += &text(centre, BOTTOM + 24.0, style, &table::size(size));
        for (index, (one, colour)) in series.iter().zip(COLOURS).enumerate() {
            let x = centre + (index as f64 - series.len() as f64 / 2.0) * bar_width;
            let speed = one.speeds[group];
            let height = (BOTTOM - y(speed)).max(1.0);
            svg += &bar(x + 1.0, BOTTOM - height, bar_width - 2.0, height, colour);
            if one.label.starts_with("rankwise") {
                let label =
                    if speed < 9.95 { format!("{speed:.1}") } else { format!("{speed:.0}") };
                let style = r#"font-size="11" font-weight="bold" text-anchor="middle""#;
                svg += &text(x + bar_width / 2.0, y(speed.max(1.0)) - 5.0, style, &label);
            }
        }
    }
    svg + "</svg>\n"
}

fn text(x: f64, y: f64, style: &str, words: &str) -> String {
    let words = words.replace('&', "&amp;").replace('<', "&lt;");
    format!("<text x=\"{x:.1}\" y=\"{y:.1}\" {style}>{words}</text>\n")
}

fn bar(x: f64, y: f64, width: f64, height: f64, colour: &str) -> String {
    let extent = format!("width=\"{width:.1}\" height=\"{height:.1}\"");
    format!("<rect x=\"{x:.1}\" y=\"{y:.1}\" {extent} fill=\"{colour}\"/>\n")
}

fn line(y: f64, style: &str) -> String {
    format!("<path d=\"M{LEFT} {y:.1}H{RIGHT}\" {style}/>\n")
}
