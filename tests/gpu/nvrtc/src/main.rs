//! `stayput-compile-kernels FILE.cu 70` prints the file's PTX for that compute capability. It needs
//! NVRTC, and no GPU.

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use cudarc::nvrtc::{CompileError, CompileOptions, compile_ptx_with_opts};

fn main() -> Result<()> {
    let [_, path, capability] = &Vec::from_iter(std::env::args())[..] else {
        bail!("usage: stayput-compile-kernels FILE.cu COMPUTE_CAPABILITY");
    };
    let source = std::fs::read_to_string(path).with_context(|| format!("cannot read {path}"))?;
    let options = CompileOptions {
        include_paths: vec![Path::new(path).with_file_name(".").display().to_string()],
        options: vec![format!("--gpu-architecture=compute_{capability}")],
        ..CompileOptions::default()
    };
    let ptx = compile_ptx_with_opts(source, options).map_err(|error| match error {
        CompileError::CompileError { log, .. } => anyhow!("{path}:\n{}", log.to_string_lossy()),
        other => anyhow!("{path}: {other}"),
    })?;
    print!("{}", ptx.to_src());
    Ok(())
}
