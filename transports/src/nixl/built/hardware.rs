//! This machine's network devices, by UCX's names for them, and which RDMA ports can be used.

use std::fs;
use std::path::Path;

use rustix::fs::{Access, access};

use crate::{NetDevices, TransportError};

pub struct Hardware {
    /// Every network interface, and every port of an RDMA card.
    pub all: Vec<String>,
    /// The ports that are up, of the cards that this process may open. A container often lists the
    /// host's cards and has none of their device files.
    pub usable_ports: Vec<String>,
}

fn folders(parent: &Path) -> Vec<String> {
    let entries = parent.read_dir().into_iter().flatten().flatten();
    let folders = entries.filter(|entry| entry.path().is_dir());
    folders.filter_map(|entry| entry.file_name().into_string().ok()).collect()
}

impl Hardware {
    pub fn here() -> Self {
        Self::under(Path::new("/"))
    }

    fn under(root: &Path) -> Self {
        let (classes, files) = (root.join("sys/class"), root.join("dev/infiniband"));
        let (cards, verbs) = (classes.join("infiniband"), classes.join("infiniband_verbs"));
        let text = |path: &Path| fs::read_to_string(path).unwrap_or_default();
        let can_open = |card: &str| {
            folders(&verbs).iter().any(|file| {
                text(&verbs.join(file).join("ibdev")).trim() == card
                    && access(files.join(file), Access::READ_OK | Access::WRITE_OK).is_ok()
            })
        };
        let (mut all, mut usable_ports) = (folders(&classes.join("net")), Vec::new());
        for card in folders(&cards) {
            let (ports, can_open) = (cards.join(&card).join("ports"), can_open(&card));
            for port in folders(&ports) {
                let is_up = text(&ports.join(&port).join("state")).trim().ends_with(": ACTIVE");
                all.push(format!("{card}:{port}"));
                usable_ports.extend((is_up && can_open).then(|| format!("{card}:{port}")));
            }
        }
        all.sort();
        usable_ports.sort();
        Self { all, usable_ports }
    }

    /// The devices that a setting means. A card's name alone stands for all its ports, and no name
    /// for every device.
    pub fn select(&self, named: &NetDevices) -> Result<Vec<String>, TransportError> {
        let NetDevices::Only(names) = named else { return Ok(self.all.clone()) };
        let mut chosen = Vec::new();
        for name in names {
            let is_meant =
                |known: &&String| *known == name || known.split(':').next() == Some(name);
            let before = chosen.len();
            chosen.extend(self.all.iter().filter(is_meant).cloned());
            if chosen.len() == before {
                let all = self.all.join(", ");
                return Err(format!("net_devices names {name:?}, which is not among {all}").into());
            }
        }
        Ok(chosen)
    }

    /// The usable RDMA ports among those.
    pub fn rdma_ports(&self, named: &NetDevices) -> Result<Vec<String>, TransportError> {
        let mut chosen = self.select(named)?;
        chosen.retain(|name| self.usable_ports.contains(name));
        Ok(chosen)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hardware() -> Hardware {
        let root = tempfile::tempdir().unwrap();
        for (file, text) in [
            ("sys/class/net/lo/mtu", ""),
            ("sys/class/net/eth0/mtu", ""),
            ("sys/class/infiniband/mlx5_0/ports/1/state", "1: DOWN\n"),
            ("sys/class/infiniband/mlx5_0/ports/2/state", "4: ACTIVE\n"),
            ("sys/class/infiniband/mlx5_1/ports/1/state", "4: ACTIVE\n"),
            ("sys/class/infiniband_verbs/uverbs0/ibdev", "mlx5_0\n"),
            ("sys/class/infiniband_verbs/uverbs1/ibdev", "mlx5_1\n"),
            ("dev/infiniband/uverbs0", ""),
        ] {
            let path = root.path().join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        Hardware::under(root.path())
    }

    #[test]
    fn a_port_that_is_down_or_has_no_device_file_is_not_usable() {
        assert_eq!(hardware().rdma_ports(&NetDevices::All).unwrap(), ["mlx5_0:2"]);
        assert_eq!(hardware().rdma_ports(&"eth0,mlx5_1".parse().unwrap()), Ok(Vec::new()));
    }

    #[test]
    fn interfaces_and_ports_are_chosen_by_name() {
        let select = |list: &str| hardware().select(&list.parse().unwrap());
        assert_eq!(select("all").unwrap(), hardware().all);
        assert_eq!(select(" mlx5_0:2, eth0,").unwrap(), ["mlx5_0:2", "eth0"]);
        assert_eq!(select("mlx5_0").unwrap(), ["mlx5_0:1", "mlx5_0:2"]);
        assert_eq!(
            select("eth0,mlx5_1:2").unwrap_err(),
            r#"net_devices names "mlx5_1:2", which is not among eth0, lo, mlx5_0:1, mlx5_0:2, mlx5_1:1"#.into()
        );
    }
}
