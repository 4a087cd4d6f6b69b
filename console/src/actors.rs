//! The actors in a survey, and finding the one that a person means.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::{Result, bail};
use stayput_actor_core::console::{ActorInfo, Console, Wanted};
use stayput_gpu_objects::{ObjectId, ProcessId};
use stayput_scheduler::{Name, Named, ProcessInfo, ProcessState, Role};

use crate::survey::Survey;
use crate::text::{escaped, some_of};

/// One actor, or a worker for tasks.
#[derive(Clone)]
pub struct Actor {
    pub process: ProcessInfo,
    /// What its process says of it, if that answered.
    pub info: Option<ActorInfo>,
    /// The name that it is registered under.
    pub registered: Option<Name>,
}

impl Actor {
    pub fn name(&self) -> &str {
        self.info.as_ref().map_or(&self.process.name, |info| &info.name)
    }

    /// Its identity, if it is a guest in another actor's process.
    pub fn packed(&self) -> Option<ObjectId> {
        self.info.as_ref().filter(|info| info.name != self.process.name).map(|info| info.id)
    }

    pub fn id(&self) -> String {
        self.packed().map_or_else(|| self.process.id.to_string(), |id| id.to_string())
    }

    pub fn is_dead(&self) -> bool {
        matches!(self.process.state, ProcessState::Dead(_))
    }

    fn is_called(&self, text: &str) -> bool {
        self.name() == text
            || self.id() == text
            || (self.packed().is_none()
                && self.process.supervisor.is_some_and(|id| id.to_string() == text))
            || self.registered.as_ref().is_some_and(|name| is_spelled(name, text))
    }

    fn describe(&self) -> String {
        format!("{} of job {} (id {})", escaped(self.name()), self.process.job, self.id())
    }
}

pub fn spelled(name: &Name) -> String {
    format!("{}/{}", name.namespace, name.name)
}

fn is_spelled(name: &Name, text: &str) -> bool {
    name.name == text || spelled(name) == text
}

pub fn every_actor() -> Wanted {
    Wanted { actors: usize::MAX, ..Wanted::default() }
}

/// Every worker, each followed by the actors packed into it.
pub fn list(survey: &Survey) -> Vec<Actor> {
    let names: HashMap<_, _> =
        survey.snapshot.names.iter().map(|(name, named)| (named.actor, name)).collect();
    let by_supervisor: HashMap<_, _> =
        survey.snapshot.names.iter().map(|(name, named)| (named.peer.id, name)).collect();
    let mut actors = Vec::new();
    for process in survey.snapshot.processes.iter().filter(|each| each.role != Role::Driver) {
        let actor = |info: Option<&ActorInfo>| Actor {
            process: process.clone(),
            info: info.cloned(),
            registered: info.and_then(|info| names.get(&info.id)).map(|&name| name.clone()),
        };
        let hosted = survey.answer(process.id).map_or(&[][..], |answer| &answer.actors);
        let (own, guests): (Vec<_>, Vec<_>) = hosted.iter().partition(|a| a.name == process.name);
        let mut first = actor(own.first().copied());
        if let Some(supervisor) = process.supervisor.filter(|_| !process.is_former) {
            first.registered = by_supervisor.get(&supervisor).map(|&name| name.clone());
        }
        actors.push(first);
        actors.extend(guests.into_iter().map(|guest| actor(Some(guest))));
    }
    actors
}

/// The one actor with this name, registered name or id. A live one hides those that have ended.
pub async fn find(
    console: &Console,
    text: &str,
    job: Option<u64>,
    timeout: Duration,
) -> Result<Actor> {
    let mut snapshot = console.snapshot().await?;
    snapshot.processes.retain(|process| job.is_none_or(|job| process.job.0 == job));
    let host = |(name, named): &(Name, Named)| is_spelled(name, text).then_some(named.peer.id);
    let hosts: Vec<ProcessId> = snapshot.names.iter().filter_map(host).collect();
    // Only its process knows a packed actor, or which of its actors has a registered name.
    let may_host = |process: &ProcessInfo| {
        hosts.contains(&process.id)
            || ObjectId::parse(text).is_ok()
            || text.rsplit_once('@').is_some_and(|(_, host)| host == process.name)
    };
    let survey = Survey::take(console, snapshot, every_actor(), timeout, may_host).await;
    let all = list(&survey);
    let mut found: Vec<_> = all.iter().filter(|actor| actor.is_called(text)).collect();
    if found.iter().any(|actor| !actor.is_dead()) {
        found.retain(|actor| !actor.is_dead());
    }
    // The incarnations of one actor are no different actors. The head lists the dead as they ended.
    let supervisor = |actor: &Actor| actor.process.supervisor.filter(|_| actor.packed().is_none());
    if let Some(&latest) = found.iter().max_by_key(|actor| !actor.process.is_former)
        && found
            .iter()
            .all(|actor| supervisor(actor).is_some() && supervisor(actor) == supervisor(latest))
    {
        found = vec![latest];
    }
    // An id is unique, but a name may also be in use in a process that did not answer.
    let is_certain = found.iter().any(|actor| actor.id() == text);
    let silent: Vec<_> = survey.silent().map(|p| format!("{} (id {})", p.name, p.id)).collect();
    if !silent.is_empty() && !is_certain {
        let silent = escaped(&some_of(silent));
        bail!("{text:?} may be in {silent}, which gave no answer; name the whole process instead");
    }
    match found[..] {
        [actor] => Ok(actor.clone()),
        [] => {
            let place = job.map(|job| format!(" in job {job}")).unwrap_or_default();
            bail!("there is no actor {text:?}{place}; `stayput list actors --all` shows them")
        }
        _ => {
            let candidates = some_of(found.iter().map(|actor| actor.describe()));
            bail!("{text:?} could be {candidates}; add --job, or give the id")
        }
    }
}
