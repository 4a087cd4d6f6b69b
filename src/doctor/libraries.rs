//! The checks of drivers and libraries.

use serde::{Deserialize, Serialize};
use stayput_gpu_objects::{BoxError, DeviceInfo, Kind, Unavailable, cuda};

/// What came of a check.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Finding<T> {
    Found(T),
    /// The machine lacks something, which is no fault.
    Missing(String),
    Failed(String),
}

impl<T> Finding<T> {
    pub fn found(&self) -> Option<&T> {
        if let Self::Found(found) = self { Some(found) } else { None }
    }

    pub fn has_failed(&self) -> bool {
        matches!(self, Self::Failed(_))
    }
}

impl<T, E: ToString> From<Result<T, E>> for Finding<T> {
    fn from(result: Result<T, E>) -> Self {
        result.map_or_else(|cause| Self::Missing(cause.to_string()), Self::Found)
    }
}

/// One kind of accelerator.
#[derive(Serialize)]
pub struct Accelerators {
    pub kind: &'static str,
    pub driver: Finding<Driver>,
    pub collectives: Option<Collectives>,
}

impl Accelerators {
    /// The name of their library of collective operations, if both it and a device were found.
    pub fn usable_library(&self) -> Option<&'static str> {
        let library = self.collectives.as_ref()?;
        self.driver.found().and(library.version.found()).map(|_| library.name)
    }
}

#[derive(Serialize)]
pub struct Collectives {
    pub name: &'static str,
    pub version: Finding<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Driver {
    pub version: Option<String>,
    pub devices: Vec<Device>,
}

#[derive(Serialize, Deserialize)]
pub struct Device {
    pub id: String,
    pub name: String,
    pub memory_bytes: u64,
}

pub fn driver(kind: &str) -> Result<Driver, Unavailable> {
    let describe = |info: &DeviceInfo| Device {
        id: info.id().to_owned(),
        name: info.name().to_owned(),
        memory_bytes: info.memory_bytes(),
    };
    let devices = Kind::find(kind)?.discover()?.iter().map(describe).collect();
    let version = (kind == cuda::KIND).then(cuda::driver_version).and_then(Result::ok);
    let version = version.map(|(major, minor)| format!("CUDA {major}.{minor}"));
    Ok(Driver { version, devices })
}

pub fn collectives(kind: &str) -> Result<String, BoxError> {
    let library = Kind::find(kind)?.backend().collective_backend().ok_or("it has none")?;
    library.version()
}
