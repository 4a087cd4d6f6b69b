//! The imitated machine, read once from the environment.

use std::str::FromStr;
use std::sync::LazyLock;
use std::time::Duration;

use crate::error::abort;

pub struct Settings {
    pub devices: u8,
    pub memory_bytes: usize,
    pub driver_version: i32,
    pub peer_access: bool,
    pub compute_capability: i32,
    pub registers_read_only: bool,
    pub are_slices: bool,
    pub mapping_waits: bool,
    pub lateness: Duration,
}

pub static SETTINGS: LazyLock<Settings> = LazyLock::new(|| Settings {
    devices: read("STAYPUT_DOUBLE_DEVICES", 2),
    memory_bytes: read("STAYPUT_DOUBLE_MEMORY_BYTES", 8 << 30),
    driver_version: read("STAYPUT_DOUBLE_DRIVER_VERSION", 13000),
    peer_access: read::<u8>("STAYPUT_DOUBLE_PEER_ACCESS", 1) != 0,
    compute_capability: read("STAYPUT_DOUBLE_COMPUTE_CAPABILITY", 90),
    registers_read_only: read::<u8>("STAYPUT_DOUBLE_REGISTERS_READ_ONLY", 1) != 0,
    are_slices: read::<u8>("STAYPUT_DOUBLE_SLICES", 0) != 0,
    mapping_waits: read::<u8>("STAYPUT_DOUBLE_MAPPING_WAITS", 0) != 0,
    lateness: Duration::from_micros(read("STAYPUT_DOUBLE_LATENESS_US", 500)),
});

fn read<T: FromStr>(name: &str, default: T) -> T {
    let Some(text) = std::env::var_os(name) else { return default };
    let value = text.to_str().and_then(|text| text.parse().ok());
    value.unwrap_or_else(|| abort(&format!("{name}={text:?} is not a number in range")))
}
