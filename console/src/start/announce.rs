//! Telling the user, and this machine's records, how the node stands.

use std::io::{IsTerminal, stderr};
use std::net::SocketAddr;
use std::path::{PathBuf, absolute};

use anyhow::Result;
use stayput_scheduler::Standing;
use stayput_scheduler::config::Config;

use super::report::{Report, State};
use super::{Options, background};
use crate::dashboard;
use crate::machine::{Daemon, LastHead};
use crate::text::note;

pub struct Announcer<'a> {
    pub options: &'a Options,
    pub config: &'a Config,
    pub head: Option<SocketAddr>,
    pub store: Option<PathBuf>,
    pub dashboard: Result<Option<dashboard::Site>>,
    pub last: Option<State>,
}

impl Announcer<'_> {
    pub fn announce(&mut self, standing: Standing<'_>) -> State {
        let Self { options, config, head, store, dashboard, last } = self;
        let (state, node, reason) = match standing {
            Standing::Joined(name) => (State::Joined, Some(name), None),
            Standing::Waiting(reason) => (State::Waiting, None, Some(reason)),
        };
        // An address that has never answered may be mistyped, so it displaces no other.
        if node.is_some() || LastHead::read(config).is_none() {
            let written = LastHead::write(config)
                .and_then(|()| Daemon::write(config, *head, store.as_deref(), node));
            written
                .unwrap_or_else(|cause| note(format_args!("cannot write in state_dir: {cause}")));
        }
        let is_news = *last != Some(State::Joined) && *last != Some(state);
        if !is_news || (head.is_some() && state == State::Waiting) {
            return state;
        }
        *last = Some(state);
        let site = dashboard.as_ref().ok().and_then(Option::as_ref);
        // A launcher puts a job's output in a file, which other users can often read.
        let is_job =
            !options.program.is_empty() || !(options.block || options.logging_to.is_some());
        let shows_token = !is_job || stderr().is_terminal();
        let report = Report {
            state,
            is_head: head.is_some(),
            address: head
                .map(|head| head.to_string())
                .or(config.address.clone())
                .unwrap_or_default(),
            node: node.map(String::from),
            reason: reason.map(String::from),
            dashboard: site.map(|site| site.url.clone()),
            dashboard_sign_in: site.filter(|_| shows_token).map(|site| site.sign_in.clone()),
            dashboard_needs_token: site.is_some(),
            dashboard_error: dashboard.as_ref().err().map(|cause| format!("{cause:#}")),
            pid: std::process::id(),
            secret_file: absolute(&config.secret_file).unwrap_or_default(),
            log_file: options.logging_to.clone(),
        };
        match options.logging_to {
            Some(_) => background::tell(Ok(&report)),
            // Standard output is the program's.
            None if !options.program.is_empty() && !options.json => {
                note(format_args!("started a head at {}", report.address));
                report
                    .dashboard_line()
                    .iter()
                    .for_each(|url| note(format_args!("its dashboard is at {url}")));
                report.dashboard_error.iter().for_each(note);
            }
            None => drop(report.print(options.json)),
        }
        state
    }
}
