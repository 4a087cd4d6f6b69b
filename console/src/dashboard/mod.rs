//! A head's dashboard and Prometheus metrics, over HTTP. No route changes anything.
//!
//! One thread serves connections, and another gathers from the cluster when a request needs it.

mod access;
mod gather;
mod history;
mod metrics;
mod server;
mod state;

use std::net::{IpAddr, SocketAddr, TcpListener};

use anyhow::{Context, Error, Result};
use stayput_scheduler::config::Config;
use stayput_scheduler::secret;
use stayput_transports::link::Secret;
use tokio::runtime::Builder;
use tokio_util::sync::CancellationToken;

use self::access::Access;
use self::gather::Gatherer;
use crate::settings::Flags;
use crate::text::say;

/// How a dashboard is reached.
pub struct Site {
    pub url: String,
    /// The URL with the token in it.
    pub sign_in: String,
}

/// Serves until `stop`, unless it is off. `head` is where other machines reach this one.
pub fn start(
    config: &Config,
    secret: &Secret,
    head: IpAddr,
    stop: &CancellationToken,
) -> Result<Option<Site>> {
    let Some(wanted) = &config.dashboard else { return Ok(None) };
    let serve = || -> Result<SocketAddr> {
        let listener = TcpListener::bind(wanted)?;
        listener.set_nonblocking(true)?;
        let address = listener.local_addr()?;
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let listener = {
            let _entered = runtime.enter();
            tokio::net::TcpListener::from_std(listener)?
        };
        let access = Access::at(address.ip(), secret);
        let serving = server::run(listener, access, Gatherer::start(config.clone())?);
        let serving = stop.clone().run_until_cancelled_owned(serving);
        let thread = std::thread::Builder::new().name("stayput-http".into());
        thread.spawn(move || runtime.block_on(serving))?;
        Ok(address)
    };
    let mut address = serve().with_context(|| {
        format!("this head has no dashboard (--dashboard moves it): cannot listen at {wanted}")
    })?;
    if address.ip().is_unspecified() {
        address.set_ip(head);
    }
    let url = format!("http://{address}/");
    Ok(Some(Site { sign_in: format!("{url}?token={}", access::token(secret)), url }))
}

/// `stayput dashboard-token`. It needs the secret file, and no head.
pub fn print_token(flags: &Flags) -> Result<()> {
    let secret = secret::load(&flags.load_for_client()?.secret_file).map_err(Error::msg)?;
    Ok(say(access::token(&secret))?)
}
