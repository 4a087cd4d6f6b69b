//! A driver that does what each line of its standard input says, and answers with `= ANSWER`.
//!
//! `main` returns at the end of the input.

use std::io::Write;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use stayput::prelude::*;

#[derive(Default)]
struct Worker {
    child: Option<WorkerHandle>,
    last_words: Option<String>,
}

#[stayput::actor]
impl Worker {
    fn pid(&self) -> u32 {
        std::process::id()
    }

    async fn start_child(&mut self) -> Result<u32> {
        Ok(self.child.insert(Worker::spawn().await?).pid().await?)
    }

    fn hang(&self) {
        loop {
            std::thread::park();
        }
    }

    fn filled(&self, len: usize, byte: u8) -> Result<Tensor> {
        let mut tensor = Tensor::zeros(DType::U8, &[len])?;
        tensor.make_mut_bytes()?.fill(byte);
        Ok(tensor)
    }

    fn is_filled(&self, tensor: Tensor, byte: u8) -> Result<bool> {
        Ok(tensor.as_bytes()? == vec![byte; tensor.numel()])
    }

    fn talk(&mut self) -> Result<()> {
        println!("plain\ttext");
        println!("\x1b[1;31mred\x1b[0m");
        println!("a\rb\x1b[2Jc\x1b]0;title\x07\u{9b}");
        std::io::stdout().write_all(b"not \xff text\n")?;
        eprintln!("to stderr");
        self.last_words = Some("no newline".into());
        Ok(())
    }

    fn say(&self, text: &str, times: usize) {
        println!("{}", text.repeat(times));
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        print!("{}", self.last_words.take().unwrap_or_default());
    }
}

/// Its hook takes its time, and then has a worker say so.
struct Saver(WorkerHandle, Duration);

#[stayput::actor]
impl Saver {
    fn new(worker: WorkerHandle, millis: u64) -> Self {
        Self(worker, Duration::from_millis(millis))
    }

    async fn serve(&self) {
        std::future::pending().await
    }

    #[stayput(on_stop)]
    async fn save(&mut self) -> Result<()> {
        std::thread::sleep(self.1);
        Ok(self.0.say("saved", 1usize).await?)
    }
}

#[stayput::main]
async fn main() -> Result<()> {
    println!("main runs");
    let mut workers = Vec::new();
    let (mut kept, mut savers) = (Vec::new(), Vec::new());
    for line in std::io::stdin().lines() {
        let line = line?;
        let words: Vec<_> = line.split(' ').collect();
        if words == ["spawn"] {
            workers.push(Worker::spawn().await?);
        }
        let last = workers.last().context("spawn first")?;
        let answer = match words[..] {
            ["spawn"] => last.pid().await?.to_string(),
            ["child"] => last.start_child().await?.to_string(),
            ["hang"] => format!("{:?}", last.hang()),
            ["talk"] => format!("{:?}", last.talk().await?),
            ["say", text, times] => format!("{:?}", last.say(text, times.parse::<usize>()?).await?),
            ["hand-off", len, byte] => {
                let byte: u8 = byte.parse()?;
                kept.push(workers[0].filled(len.parse::<usize>()?, byte));
                last.is_filled(&kept[kept.len() - 1], byte).await?.to_string()
            }
            ["saver", millis, how] => {
                let spawn = Saver::spawn(last, millis.parse::<u64>()?);
                let saver = spawn.max_restarts((how == "restartable").into()).await?;
                match how {
                    "busy" => drop(saver.serve()),
                    "leaked" => std::mem::forget(saver.clone()),
                    _ => {}
                }
                savers.push(saver);
                how.to_owned()
            }
            ["exit"] => std::process::exit(3),
            ["panic"] => panic!("as told"),
            _ => bail!("unknown command {line:?}"),
        };
        println!("= {answer}");
    }
    Ok(())
}
