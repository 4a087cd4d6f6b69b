//! The target for settings and launchers.

use std::io::ErrorKind::NotFound;

use stayput_scheduler::config::{Config, Launcher};

/// The bytes are read as a file, and as lines of `NAME=VALUE` for the other sources.
pub fn run(bytes: &[u8]) -> bool {
    let text = String::from_utf8_lossy(bytes);
    let pairs = text.lines().filter_map(|line| line.split_once('='));
    let pairs: Vec<_> = pairs.map(|(name, value)| (name.to_owned(), value.to_owned())).collect();
    let variables = |pairs: Vec<(String, String)>| {
        let variables = pairs.into_iter().map(|(name, value)| (name.into(), value.into()));
        Config::from_sources(&[], variables, |_| Err(NotFound.into()))
    };
    let get = |name: &str| pairs.iter().find(|pair| pair.0 == name).map(|pair| pair.1.clone());
    let is_launched = matches!(Launcher::from_variables(get), Ok(Some(_)));
    let configs = [
        Config::from_sources(&[], [], |_| Ok(bytes.to_vec())),
        Config::from_sources(&pairs, [], |_| Err(NotFound.into())),
        variables(pairs.clone()),
    ];
    let mut is_taken = is_launched;
    for config in configs.into_iter().flatten() {
        // A worker must be able to read what its node passes on.
        let passed = config.to_variables();
        variables(passed.clone()).unwrap_or_else(|error| panic!("{passed:?}: {error}"));
        is_taken |= Config::settings().iter().any(|setting| config.is_given(setting.key));
    }
    is_taken
}

pub fn samples() -> Vec<Vec<u8>> {
    let samples = [
        "cpus = 0.5\nports = \"20000-20999\"\nencrypt = false\naddress = \"[::1]:7463\"\n\
         [labels]\nrack = \"a\"\n[accelerators]\nnpu = [\"0\", \"1\"]\n",
        "host=10.0.0.1\nmemory_limit_bytes=1000\nresources=a=1,b=2\ndashboard=off\nstate_dir=/a/b\n",
        "HOME=/a\nSTAYPUT_LINK=quic\nSTAYPUT_DETECTION_MS=250\nSTAYPUT_SECRET_FILE=~/secret\n",
        "SLURM_JOB_ID=1\nSLURM_NODEID=1\nSLURM_PROCID=1\nSLURM_LOCALID=0\nSLURM_NNODES=3\n\
         SLURM_JOB_NODELIST=gpu[01-02,07]\nSLURM_STEP_NODELIST=gpu[01-02,07]\nSTAYPUT_PORT=1\n",
        "RANK=2\nLOCAL_RANK=0\nGROUP_RANK=1\nWORLD_SIZE=4\nLOCAL_WORLD_SIZE=2\nMASTER_ADDR=gpu01\n\
         STAYPUT_PORT=1\n",
    ];
    samples.map(Vec::from).into()
}
