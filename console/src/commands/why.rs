//! `stayput why`: what an object, an actor or the oldest calls wait for, followed from process to process.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet, VecDeque};
use std::io;
use std::pin::pin;
use std::time::Duration;

use anyhow::{Result, bail};
use futures::StreamExt;
use futures::future::{Either, select};
use futures_timer::Delay;
use serde::Serialize;
use stayput_actor_core::console::{Console, ObjectInfo, Wanted};
use stayput_gpu_objects::{ObjectId, ProcessId};
use stayput_scheduler::{ProcessInfo, Snapshot};

use super::rows::{Object, Process};
use super::{Format, Scope, note_silent};
use crate::actors;
use crate::survey::inspect;
use crate::text::{json, optional, say, span};

/// How many objects are looked up, nearest first.
const FOLLOWED: usize = 200;
/// How many running calls are shown when no ref is given.
const OLDEST: usize = 10;
/// A method that has run for so long, and awaits no ref, has its stack shown.
const STUCK: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Options {
    /// A ref's id, alone or as `{:?}` prints the ref; or an actor [default: the oldest calls]
    #[arg(value_name = "REF|ACTOR", value_parser = parse_subject)]
    subject: Option<Subject>,
    #[command(flatten)]
    scope: Scope,
    #[command(flatten)]
    format: Format,
}

#[derive(Clone)]
enum Subject {
    Ref(ObjectId),
    Actor(String),
}

fn parse_subject(text: &str) -> Result<Subject, String> {
    match text.trim().strip_prefix("ObjectRef(") {
        Some(rest) => {
            ObjectId::parse(rest.split([' ', ')']).next().unwrap_or(rest)).map(Subject::Ref)
        }
        None => {
            Ok(ObjectId::parse(text).map_or_else(|_| Subject::Actor(text.into()), Subject::Ref))
        }
    }
}

#[derive(Serialize)]
struct Why {
    /// Those asked about come first.
    objects: Vec<Link>,
    /// In each, every object waits for the next, and the last for the first.
    circles: Vec<Vec<String>>,
    /// Those waited for that no process says it keeps. Any others missing were not looked up.
    not_found: Vec<String>,
    no_answer: Vec<Process>,
}

#[derive(Serialize)]
struct Link {
    #[serde(flatten)]
    object: Object,
    reason: Option<String>,
    waits_for: Vec<String>,
    running_seconds: Option<f64>,
    /// Innermost first.
    stack: Vec<String>,
}

struct Search<'a> {
    console: &'a Console,
    snapshot: &'a Snapshot,
    timeout: Duration,
    /// These are not asked again.
    silent: HashSet<ProcessId>,
}

impl<'a> Search<'a> {
    /// An id does not name its keeper. That is most often the `likely` one, and else all are asked.
    async fn find(
        &mut self,
        id: ObjectId,
        likely: Option<ProcessId>,
    ) -> Option<(&'a ProcessInfo, ObjectInfo)> {
        let processes = &self.snapshot.processes;
        let awake = processes.iter().filter(|process| !self.silent.contains(&process.id));
        let (first, rest): (Vec<_>, Vec<_>) = awake.partition(|process| Some(process.id) == likely);
        for asked in [first, rest] {
            let wanted = Wanted { object: Some(id), ..Wanted::default() };
            let mut answers = pin!(inspect(self.console, asked, wanted, self.timeout));
            while let Some((process, answer)) = answers.next().await {
                let Some(answer) = answer else {
                    self.silent.insert(process);
                    continue;
                };
                if let Some(object) = answer.objects.into_iter().find(|object| object.id == id) {
                    return Some((processes.iter().find(|each| each.id == process)?, object));
                }
            }
        }
        None
    }

    async fn stack(&self, keeper: &ProcessInfo, object: &ObjectInfo) -> Option<Vec<String>> {
        object
            .waiting
            .as_ref()
            .filter(|it| it.objects.is_empty() && it.running_for > Some(STUCK))?;
        let asked = pin!(self.console.stack(keeper.peer.as_ref()?, object.id));
        // The first time, it reads its binary's symbols.
        match select(asked, Delay::new(4 * self.timeout)).await {
            Either::Left((stack, _)) => stack.ok(),
            Either::Right(_) => None,
        }
    }

    /// The calls that have run the longest, each with its keeper.
    async fn oldest(
        &mut self,
        chosen: impl Fn(&ProcessInfo) -> bool,
    ) -> Vec<(ObjectId, Option<ProcessId>)> {
        let asked = self.snapshot.processes.iter().filter(|it| chosen(it)).collect();
        let wanted = Wanted { running: OLDEST, ..Wanted::default() };
        let (mut answers, mut calls) =
            (pin!(inspect(self.console, asked, wanted, self.timeout)), Vec::new());
        while let Some((process, answer)) = answers.next().await {
            self.silent.extend(answer.is_none().then_some(process));
            for call in answer.into_iter().flat_map(|answer| answer.objects) {
                calls.push((Reverse(call.waiting.and_then(|it| it.running_for)), call.id, process));
            }
        }
        calls.sort();
        calls.into_iter().take(OLDEST).map(|(_, call, keeper)| (call, Some(keeper))).collect()
    }

    fn reason(&self, keeper: ProcessId, object: &ObjectInfo) -> Option<String> {
        let waiting = object.waiting.as_ref()?;
        let mut tasks = self.snapshot.waiting_tasks.iter();
        Some(match tasks.find(|it| it.asker == keeper && Some(it.query) == waiting.query) {
            Some(line) => format!("{}: {}", waiting.reason, line.reason),
            None => waiting.reason.clone(),
        })
    }
}

pub async fn run(Options { subject, scope, format }: Options, console: &Console) -> Result<()> {
    let (snapshot, timeout) = (scope.snapshot(console).await?, scope.timeout);
    let mut search = Search { console, snapshot: &snapshot, timeout, silent: HashSet::new() };
    let roots = match &subject {
        Some(Subject::Ref(root)) => vec![(*root, None)],
        Some(Subject::Actor(name)) => {
            let actor = actors::find(console, name, scope.job, timeout).await?;
            search.oldest(|process| process.id == actor.process.id).await
        }
        None => search.oldest(|process| scope.has(process)).await,
    };
    let (mut objects, mut not_found) = (Vec::new(), Vec::new());
    let mut seen: HashSet<_> = roots.iter().map(|root| root.0).collect();
    let (root_ids, mut queue) =
        (Vec::from_iter(roots.iter().map(|it| it.0.to_string())), VecDeque::from(roots));
    for _ in 0..FOLLOWED {
        let Some((id, likely)) = queue.pop_front() else { break };
        let Some((keeper, object)) = search.find(id, likely).await else {
            not_found.push(id.to_string());
            continue;
        };
        let awaited = object.waiting.iter().flat_map(|waiting| waiting.objects.iter().copied());
        queue.extend(awaited.clone().filter(|&id| seen.insert(id)).map(|id| (id, Some(keeper.id))));
        let (reason, waits_for) =
            (search.reason(keeper.id, &object), awaited.map(|id| id.to_string()));
        objects.push(Link {
            object: Object::new(keeper, &object),
            reason,
            waits_for: waits_for.collect(),
            running_seconds: object
                .waiting
                .as_ref()
                .and_then(|it| Some(it.running_for?.as_secs_f64())),
            stack: search.stack(keeper, &object).await.unwrap_or_default(),
        });
    }
    let silent = || snapshot.processes.iter().filter(|process| search.silent.contains(&process.id));
    if let Some(Subject::Ref(root)) = subject.filter(|_| objects.is_empty()) {
        note_silent(silent());
        let which = if silent().count() == 0 { "no process" } else { "no process that answers" };
        bail!(
            "{which} keeps {root}: its value has gone to its caller, it was dropped, or its actor died"
        );
    }
    let mut why = Why {
        objects,
        circles: Vec::new(),
        not_found,
        no_answer: silent().map(Process::new).collect(),
    };
    let (lines, circles) = Chain::of(&why, &root_ids);
    why.circles = circles;
    if format.json {
        return Ok(json(&why)?);
    }
    if lines.is_empty() {
        say("No method is running. `stayput status` shows what waits for resources.")?;
    }
    print(&lines, &why.circles)?;
    note_silent(silent());
    Ok(())
}

fn print(lines: &[String], circles: &[Vec<String>]) -> io::Result<()> {
    lines.iter().try_for_each(say)?;
    for circle in circles {
        say("")?;
        say(format_args!("A circle of waits: {} -> {}", circle.join(" -> "), circle[0]))?;
    }
    Ok(())
}

/// A walk, depth first, that gives one line for each wait.
struct Chain<'a> {
    why: &'a Why,
    /// The links that have no line yet.
    unseen: HashMap<&'a str, &'a Link>,
    path: Vec<&'a str>,
    lines: Vec<String>,
    circles: Vec<Vec<String>>,
}

impl<'a> Chain<'a> {
    fn of(why: &'a Why, roots: &'a [String]) -> (Vec<String>, Vec<Vec<String>>) {
        let unseen = why.objects.iter().map(|link| (link.object.id.as_str(), link)).collect();
        let mut chain =
            Self { why, unseen, path: Vec::new(), lines: Vec::new(), circles: Vec::new() };
        for root in roots {
            if chain.unseen.contains_key(root.as_str()) {
                chain.visit(root);
            }
        }
        (chain.lines, chain.circles)
    }

    fn visit(&mut self, id: &'a str) {
        let indent = "  ".repeat(self.path.len());
        let Some(link) = self.unseen.remove(id) else {
            let words = if let Some(start) = self.path.iter().position(|&earlier| earlier == id) {
                self.circles.push(self.path[start..].iter().map(|&id| id.into()).collect());
                "it is above, so they wait in a circle"
            } else if self.why.objects.iter().any(|link| link.object.id == id) {
                "see above"
            } else if self.why.not_found.iter().any(|lost| lost == id) {
                "no process says that it keeps it"
            } else {
                "not followed; ask about it to go on"
            };
            return self.lines.push(format!("{indent}{id}: {words}"));
        };
        let Object { state, error, made_by, .. } = &link.object;
        let words = match (&link.reason, error) {
            (Some(reason), _) => reason.clone(),
            (_, Some(error)) => format!("it has failed: {error}"),
            _ if *state == "view" => "it is a view of finished memory".into(),
            _ => format!("it is {state}"),
        };
        let time = link.running_seconds.map(Duration::from_secs_f64);
        let time = optional(&time.map(|time| format!("; it has run for {}", span(time))));
        self.lines.push(format!("{indent}{id} ({made_by}): {words}{time}"));
        self.lines.extend(link.stack.iter().map(|frame| format!("{indent}    in {frame}")));
        self.path.push(id);
        link.waits_for.iter().for_each(|next| self.visit(next));
        self.path.pop();
    }
}
