//! A relay in front of a head, which can end its connections as a load balancer or a NAT does.

use std::io;
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::sync::{Arc, Mutex, Weak};
use std::thread;
use std::time::Duration;

use rustix::net::sockopt::set_socket_linger;

use crate::harness::vacant_address;

#[derive(Default)]
struct State {
    sockets: Vec<Weak<TcpStream>>,
    is_down: bool,
}

pub struct Proxy {
    pub address: String,
    state: Arc<Mutex<State>>,
}

fn relay(from: Arc<TcpStream>, to: Arc<TcpStream>) {
    thread::spawn(move || {
        let _ = io::copy(&mut &*from, &mut &*to);
        let _ = to.shutdown(Shutdown::Read);
    });
}

fn accept(listener: &TcpListener, head: SocketAddr, state: &Weak<Mutex<State>>) -> Option<()> {
    let (near, state) = (Arc::new(listener.accept().ok()?.0), state.upgrade()?);
    let mut state = state.lock().unwrap();
    if !state.is_down
        && let Ok(far) = TcpStream::connect(head).map(Arc::new)
    {
        [&near, &far].into_iter().for_each(|socket| socket.set_nodelay(true).unwrap());
        state.sockets.extend([&near, &far].map(Arc::downgrade));
        relay(near.clone(), far.clone());
        relay(far, near);
    }
    Some(())
}

impl Proxy {
    pub fn to(head: &str) -> Self {
        let (head, address) = (head.parse().unwrap(), vacant_address());
        let (listener, echo) =
            (TcpListener::bind(address).unwrap(), UdpSocket::bind(address).unwrap());
        let state = Arc::<Mutex<State>>::default();
        let weak = Arc::downgrade(&state);
        thread::spawn(move || while accept(&listener, head, &weak).is_some() {});
        // It answers the UDP probe as the head would.
        thread::spawn(move || {
            let mut probe = [0; 64];
            while let Ok((len, from)) = echo.recv_from(&mut probe) {
                let _ = echo.send_to(&probe[..len], from);
            }
        });
        Self { address: address.to_string(), state }
    }

    /// Ends every connection at both ends, with a reset or else in good order, and takes no more.
    pub fn shut(&self, by_reset: bool) {
        let mut state = self.state.lock().unwrap();
        state.is_down = true;
        for socket in state.sockets.drain(..).filter_map(|socket| socket.upgrade()) {
            set_socket_linger(&socket, by_reset.then_some(Duration::ZERO)).unwrap();
            // That ends its relays, which close it.
            let _ = socket.shutdown(Shutdown::Read);
        }
    }

    /// The same, for this long.
    pub fn cut(&self, by_reset: bool, time: Duration) {
        self.shut(by_reset);
        thread::sleep(time);
        self.state.lock().unwrap().is_down = false;
    }
}
