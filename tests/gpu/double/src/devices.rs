//! The machine's devices, and which of them a process sees.

use crate::error::{Error, NO_DEVICE, NOT_SUPPORTED, Result, ensure};
use crate::settings::SETTINGS;

/// A device by its place on the machine, which unlike its ordinal is the same in every process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Device(pub u8);

impl Device {
    pub fn uuid(self) -> [u8; 16] {
        let mut uuid = 0xd00b1e00_57a7_4907_8e57_c0ffee000000_u128.to_be_bytes();
        uuid[3] = self.0;
        uuid[15] = self.0;
        uuid
    }

    fn uuid_text(self) -> String {
        let mut text = format!("{:032x}", u128::from_be_bytes(self.uuid()));
        for dash in [20, 16, 12, 8] {
            text.insert(dash, '-');
        }
        format!("GPU-{text}")
    }

    pub fn can_map(self, owner: Device) -> bool {
        self == owner || SETTINGS.peer_access
    }

    /// The value of a `CUdevice_attribute`, after an H100.
    pub fn attribute(self, attribute: u32) -> Result<i32> {
        Ok(match attribute {
            1..=3 => 1024,       // threads in a block, and along its x and y
            4 => 64,             // threads along a block's z
            5 => i32::MAX,       // blocks along a grid's x
            6 | 7 => 65535,      // blocks along its y and z
            8 => 48 << 10,       // shared memory of a block
            10 => 32,            // warp size
            16 => 132,           // multiprocessors
            18 | 20 => 0,        // integrated; compute mode
            19 | 31 | 41 => 1,   // maps host memory; concurrent kernels; unified addressing
            33 => self.0.into(), // PCI bus
            34 | 50 => 0,        // PCI device and domain
            40 => 3,             // copy engines
            75 => SETTINGS.compute_capability / 10,
            76 => SETTINGS.compute_capability % 10,
            113 => SETTINGS.registers_read_only.into(),
            83 => 0,              // managed memory
            102 | 103 => 1,       // virtual memory, and its export by descriptor
            104 | 105 | 128 => 0, // its export by Windows and fabric handles
            110 | 116 => 1,       // GPUDirect RDMA, with and without virtual memory
            115 => 1,             // memory pools
            124 | 125 => 0,       // dma_buf; IPC events
            _ => return Err(Error::new(NOT_SUPPORTED, format!("attribute {attribute}"))),
        })
    }
}

/// The devices that a value of `CUDA_VISIBLE_DEVICES` leaves, by ordinal.
///
/// The first entry decides between indices and UUIDs. The list ends before the first entry that
/// does not name exactly one device.
pub fn visible(list: Option<&str>) -> Result<Vec<Device>> {
    let all = (0..SETTINGS.devices).map(Device);
    let by_uuid = |entry: &str| {
        let mut matches = all.clone().filter(|device| device.uuid_text().starts_with(entry));
        matches.next().filter(|_| entry.len() > "GPU-".len() && matches.next().is_none())
    };
    let by_index = |entry: &str| {
        let digits = entry.trim_start().split(|c: char| !c.is_ascii_digit()).next()?;
        all.clone().nth(digits.parse().ok()?)
    };
    let devices: Vec<_> = match list {
        None => all.clone().collect(),
        Some(list) if list.starts_with("GPU-") => list.split(',').map_while(by_uuid).collect(),
        Some(list) => list.split(',').map_while(by_index).collect(),
    };
    let repeats = (0..devices.len()).any(|i| devices[..i].contains(&devices[i]));
    ensure!(!repeats, INVALID_DEVICE, "CUDA_VISIBLE_DEVICES names a device twice");
    if devices.is_empty() { Err(Error::quiet(NO_DEVICE)) } else { Ok(devices) }
}
