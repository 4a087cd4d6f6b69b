//! Running a program in a mount namespace of its own, to show it a machine other than this one.

use std::process::Command;

use super::skip;

/// Leaves the machine with loopback and one RDMA card that is up and can be opened. The card is
/// only files, and carries nothing. The real `/dev` goes under the program's `HOME`.
pub const RDMA_CARD: &str = r#"
    mkdir -p "$HOME/dev"
    mount --rbind /dev "$HOME/dev"
    mount -t tmpfs none /dev
    ln -s "$HOME"/dev/* /dev
    rm -f /dev/infiniband
    mkdir /dev/infiniband
    touch /dev/infiniband/uverbs0
    mount -t tmpfs none /sys/class
    mkdir -p /sys/class/net/lo /sys/class/infiniband/card0/ports/1 /sys/class/infiniband_verbs/uverbs0
    echo '4: ACTIVE' >/sys/class/infiniband/card0/ports/1/state
    echo card0 >/sys/class/infiniband_verbs/uverbs0/ibdev"#;

/// `command`, run after the shell's `mounts`. Its variables must all be its own. With `None` this
/// user may make no namespace, and the test has been said to be skipped.
pub fn after_mounts(mounts: &str, command: &Command) -> Option<Command> {
    let unshare = |script: &str| {
        let mut unshare = Command::new("unshare");
        unshare.args(["--map-root-user", "--mount", "sh", "-ec", script]).env_clear();
        unshare.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
        unshare.env("PATH", std::env::var_os("PATH").unwrap_or_default());
        unshare
    };
    if !unshare("mount -t tmpfs none /mnt").output().is_ok_and(|output| output.status.success()) {
        skip("no mount namespace can be made");
        return None;
    }
    let mut mounted = unshare(&format!("{mounts}\nexec \"$0\" \"$@\""));
    mounted.arg(command.get_program()).args(command.get_args());
    Some(mounted)
}
