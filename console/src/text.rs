//! Output: tables, amounts, JSON and notes. Whatever a user named is shown as text alone.

use std::fmt::Display;
use std::io::{self, BufWriter, Write};
use std::time::Duration;

use serde::Serialize;
use unicode_width::UnicodeWidthStr;

/// Spells out whatever could move the cursor, change the colour or reorder the line.
pub fn escaped(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            shown.extend(c.escape_default());
        } else {
            shown.push(c);
        }
    }
    shown
}

/// One line on standard output.
pub fn say(line: impl Display) -> io::Result<()> {
    writeln!(io::stdout(), "{}", escaped(&line.to_string()))
}

/// A message on standard error, which may be closed.
pub fn note(message: impl Display) {
    let lines: Vec<_> = message.to_string().lines().map(escaped).collect();
    let _ = io::stderr().write_all(format!("stayput: {}\n", lines.join("\n")).as_bytes());
}

/// One value on one line of standard output.
pub fn json(value: &impl Serialize) -> io::Result<()> {
    write_json(io::stdout().lock(), value)
}

pub fn write_json(to: impl Write, value: &impl Serialize) -> io::Result<()> {
    let mut out = BufWriter::new(to);
    serde_json::to_writer(&mut out, value)?;
    writeln!(out)?;
    out.flush()
}

/// Prints aligned columns under their titles. An empty cell shows as a dash.
pub fn table<const N: usize>(
    titles: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> io::Result<()> {
    let shown = |cell: String| if cell.is_empty() { "-".into() } else { escaped(&cell) };
    let mut lines = vec![titles.map(String::from)];
    lines.extend(rows.into_iter().map(|row| row.map(shown)));
    let widths: [usize; N] =
        std::array::from_fn(|at| lines.iter().map(|line| line[at].width()).max().unwrap_or(0));
    let mut out = BufWriter::new(io::stdout().lock());
    for line in &lines {
        for (cell, width) in line.iter().zip(widths).take(N - 1) {
            write!(out, "{cell}{}", " ".repeat(width - cell.width() + 2))?;
        }
        writeln!(out, "{}", line[N - 1])?;
    }
    out.flush()
}

/// Such as `512 B` or `1.5 GiB`.
pub fn bytes(len_bytes: u64) -> String {
    let mut units = [("TiB", 40), ("GiB", 30), ("MiB", 20), ("KiB", 10)].into_iter();
    match units.find(|(_, shift)| len_bytes >> shift > 0) {
        Some((unit, shift)) => format!("{:.1} {unit}", len_bytes as f64 / (1u64 << shift) as f64),
        None => format!("{len_bytes} B"),
    }
}

/// Such as `0.4 s`, `12 min` or `3 h`.
pub fn span(time: Duration) -> String {
    match time.as_secs() {
        ..10 if time.subsec_nanos() > 0 => format!("{:.1} s", time.as_secs_f64()),
        seconds @ ..120 => format!("{seconds} s"),
        seconds @ ..7200 => format!("{} min", seconds / 60),
        seconds => format!("{} h", seconds / 3600),
    }
}

/// Such as `1 node` or `3 nodes`.
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// The first few, and how many more there are.
pub fn some_of(items: impl IntoIterator<Item = impl Display>) -> String {
    let mut items = items.into_iter();
    let first: Vec<_> = items.by_ref().take(8).map(|item| item.to_string()).collect();
    match items.count() {
        0 => first.join(", "),
        more => format!("{} and {more} more", first.join(", ")),
    }
}

/// The value, or nothing.
pub fn optional(value: &Option<impl Display>) -> String {
    value.as_ref().map(ToString::to_string).unwrap_or_default()
}

/// One word for a shell, quoted if it must be.
pub fn word(text: &str) -> String {
    if text.chars().all(|c| c.is_alphanumeric() || "-_./:".contains(c)) {
        return text.to_owned();
    }
    format!("'{}'", text.replace('\'', r"'\''"))
}
