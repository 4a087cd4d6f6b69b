//! Who may read: whoever has the token. On loopback the metrics are open too.
//!
//! No cookie is set, since a browser would send it to every port of the host, other users' too.

use std::net::IpAddr;

use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::Request;
use hyper::header::{AUTHORIZATION, HOST};
use hyper::http::uri::Authority;
use stayput_transports::link::Secret;
use subtle::ConstantTimeEq;

pub struct Access {
    token: String,
    is_on_loopback: bool,
}

pub fn token(secret: &Secret) -> String {
    secret.token("dashboard")
}

impl Access {
    pub fn at(listening: IpAddr, secret: &Secret) -> Self {
        Self { token: token(secret), is_on_loopback: is_loopback(listening) }
    }

    pub fn admits<B>(&self, request: &Request<B>) -> bool {
        let (uri, text) = (request.uri(), |name| request.headers().get(name)?.to_str().ok());
        let is_right = |offered: &[u8]| offered.ct_eq(self.token.as_bytes()).into();
        let mut pairs = uri.query().unwrap_or_default().split('&');
        let in_url = pairs.find_map(|pair| pair.strip_prefix("token="));
        // Any site can point a name of its own at loopback, but a browser then sends that name.
        let is_local = self.is_on_loopback && text(HOST).is_some_and(names_loopback);
        (is_local && uri.path() == "/metrics")
            || in_url.is_some_and(|offered| is_right(offered.as_bytes()))
            || text(AUTHORIZATION).and_then(offered_token).is_some_and(|offered| is_right(&offered))
    }
}

fn is_loopback(address: IpAddr) -> bool {
    address.to_canonical().is_loopback()
}

/// Any port will do, since a tunnel may have another.
fn names_loopback(host: &str) -> bool {
    host.parse().is_ok_and(|authority: Authority| {
        let host = authority.host();
        host.eq_ignore_ascii_case("localhost")
            || host.trim_matches(['[', ']']).parse().is_ok_and(is_loopback)
    })
}

/// A bearer token, or the password of any user.
fn offered_token(authorization: &str) -> Option<Vec<u8>> {
    let (scheme, value) = authorization.split_once(' ')?;
    match scheme.to_ascii_lowercase().as_str() {
        "bearer" => Some(value.trim().into()),
        "basic" => {
            let pair = BASE64_STANDARD.decode(value.trim()).ok()?;
            pair.splitn(2, |&byte| byte == b':').nth(1).map(Vec::from)
        }
        _ => None,
    }
}
