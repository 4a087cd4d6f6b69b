//! Workers' output: bars that are redrawn, and a reader that does not keep up.

use std::io::{BufRead, BufReader, Read, Write};
use std::process::Stdio;

use crate::harness::{Cluster, hear, program_line};

const LINES: usize = 4000;

#[derive(Default)]
struct Printer;

#[stayput::actor]
impl Printer {
    fn print(&self, text: String, times: usize) {
        let mut out = std::io::stdout().lock();
        (0..times).for_each(|_| out.write_all(text.as_bytes()).unwrap());
        out.flush().unwrap();
    }
}

program! {
    async fn draws() {
        let printer = Printer::spawn().await.unwrap();
        for text in ["\r10%", "\r15%\r20%\r", "\r100%\nplain\r\n"] {
            printer.print(text, 1).await.unwrap();
            hear().await;
        }
    }
}

#[test]
fn a_bar_shows_as_it_is_drawn() {
    let cluster = Cluster::start(&[]);
    let mut driver = cluster.run(&[], "output::draws");
    for frame in ["10%", "20%", "plain"] {
        driver.line_with(frame);
        driver.send("next");
    }
    let output = driver.succeeds();
    let shown = Vec::from_iter(output.lines().filter_map(|it| it.strip_prefix("(Printer#0) ")));
    assert_eq!(shown, ["10%", "20%", "100%", "plain"]);
}

program! {
    async fn floods() {
        let printer = Printer::spawn().await.unwrap();
        printer.print("x".repeat(4000) + "\n", LINES).await.unwrap();
        eprintln!("printed");
    }
}

#[test]
fn every_line_is_shown_or_counted_as_lost() {
    let cluster = Cluster::start(&[]);
    let mut command = cluster.command(&["run"]);
    command.args(program_line("output::floods")).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut driver = command.spawn().unwrap();
    let mut errors = BufReader::new(driver.stderr.take().unwrap()).lines().map(Result::unwrap);
    // Nothing of its output is read until then.
    assert!(errors.any(|line| line == "printed"));
    let mut output = String::new();
    driver.stdout.take().unwrap().read_to_string(&mut output).unwrap();
    let count = |line: &str| {
        let before = line.split_once(" lines of output were lost")?.0;
        before.rsplit(' ').next()?.parse::<usize>().ok()
    };
    let lost: usize =
        errors.filter_map(|it| count(&it)).chain(output.lines().filter_map(count)).sum();
    assert!(driver.wait().unwrap().success());
    assert!(lost > 0);
    assert_eq!(output.matches("(Printer#0) ").count() + lost, LINES);
}
