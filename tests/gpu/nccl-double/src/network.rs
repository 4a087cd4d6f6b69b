//! Where the double listens, how ranks find each other, and what it needs of `/dev/shm` (rules 9
//! to 12).

use std::io::{self, BufRead, BufReader, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{LazyLock, OnceLock};
use std::{env, thread};

use crate::error::{INVALID_USAGE, Result, SYSTEM_ERROR, system, warn};
use crate::hooks;

/// About the size of NCCL's `ncclProxyOpsPool`.
const POOL_BYTES: u64 = 34_000_000;

/// The address of this process's interface, which is chosen once.
pub fn address() -> Result<IpAddr> {
    static CHOSEN: LazyLock<Option<IpAddr>> = LazyLock::new(|| {
        let all = if_addrs::get_if_addrs().ok()?;
        let find = |list: &str| {
            let (is_negated, list) = (list.starts_with('^'), list.trim_start_matches('^'));
            let is_listed = |name: &str| match list.strip_prefix('=') {
                Some(names) => names.split(',').any(|listed| listed == name),
                None => list.split(',').any(|prefix| name.starts_with(prefix)),
            };
            all.iter().find(|it| is_listed(&it.name) != is_negated).map(|it| it.ip())
        };
        match env::var("NCCL_SOCKET_IFNAME") {
            Ok(list) if list.len() > 1 => find(&list),
            _ => ["ib", "^docker,lo,virbr", "docker", "lo"].into_iter().find_map(find),
        }
    });
    CHOSEN.ok_or_else(|| warn(INVALID_USAGE, "Bootstrap : no socket interface found"))
}

pub fn listen() -> Result<TcpListener> {
    TcpListener::bind((address()?, 0)).map_err(system)
}

/// What a new communicator opens besides its own listener. `net_name` is from its configuration.
pub fn open_for_communicator(net_name: Option<&str>) -> Result {
    static RAS: OnceLock<Option<TcpListener>> = OnceLock::new();
    static IS_IB_DISABLED: LazyLock<bool> =
        LazyLock::new(|| env::var("NCCL_IB_DISABLE").as_deref() == Ok("1"));
    let listener = listen()?;
    RAS.get_or_init(|| {
        let is_enabled = env::var("NCCL_RAS_ENABLE").as_deref() != Ok("0");
        hooks::RAS_PORTS.store(is_enabled.into(), SeqCst);
        is_enabled.then_some(listener)
    });
    let net = env::var("NCCL_NET").ok();
    let is_socket = net.as_deref().or(net_name).is_some_and(|it| it.eq_ignore_ascii_case("socket"));
    hooks::RDMA_USERS.fetch_add((!is_socket && !*IS_IB_DISABLED).into(), SeqCst);
    Ok(())
}

/// Starts the thread that tells the ranks of one communicator where the others listen.
pub fn start_root() -> Result<SocketAddr> {
    let listener = listen()?;
    let address = listener.local_addr().map_err(system)?;
    let introduce = move || {
        let mut ranks = Vec::new();
        loop {
            let (socket, _) = listener.accept().ok()?;
            let line = BufReader::new(&socket).lines().next()?.ok()?;
            let [rank, size, address] = Vec::from_iter(line.split(' ')).try_into().ok()?;
            ranks.push((rank.parse::<usize>().ok()?, address.to_owned(), socket));
            if size.parse() == Ok(ranks.len()) {
                break;
            }
        }
        ranks.sort_by_key(|(rank, ..)| *rank);
        let table = Vec::from_iter(ranks.iter().map(|(_, address, _)| address.as_str())).join(" ");
        ranks.iter().try_for_each(|(.., socket)| (&*socket).write_all(table.as_bytes())).ok()
    };
    thread::Builder::new().name("nccl-double-root".into()).spawn(introduce).map_err(system)?;
    Ok(address)
}

/// Tells the root where a rank listens. Its answer, and then the socket's end, follow.
pub fn check_in(
    root: SocketAddr,
    (rank, size): (usize, usize),
    own: SocketAddr,
) -> io::Result<TcpStream> {
    let mut socket = TcpStream::connect(root)?;
    socket.write_all(format!("{rank} {size} {own}\n").as_bytes())?;
    socket.set_nonblocking(true)?;
    Ok(socket)
}

/// As in NCCL, the warning that names the folder is not the last.
pub fn check_shared_memory() -> Result {
    let room = rustix::fs::statvfs("/dev/shm").map_or(0, |it| it.f_bavail * it.f_frsize);
    if room >= POOL_BYTES {
        return Ok(());
    }
    warn(SYSTEM_ERROR, "failed to extend a file in /dev/shm: No space left on device");
    Err(warn(SYSTEM_ERROR, "[Proxy Service 0] Failed to execute operation Init"))
}
