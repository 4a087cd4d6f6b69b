//! Runs the example, and writes and compares models with the `safetensors` crate.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Output;
use std::time::Duration;

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use tempfile::TempDir;
use tokio::process::Command;

/// Long enough to download a model.
pub const PATIENCE: Duration = Duration::from_secs(600);

/// The example, run in a folder of its own.
pub struct Example {
    folder: TempDir,
    variables: Vec<(&'static str, String)>,
}

impl Example {
    /// The folder starts with [`small_model`] in `model.safetensors`.
    pub fn new() -> Self {
        let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        fs::write(folder.path().join("model.safetensors"), small_model()).unwrap();
        Self { folder, variables: Vec::new() }
    }

    pub fn env(&mut self, name: &'static str, value: impl Into<String>) {
        self.variables.push((name, value.into()));
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    async fn run(&self, arguments: &str) -> Output {
        let mut command = Command::new(env!("CARGO_BIN_EXE_weight-sync-example"));
        command.args(arguments.split(' ')).envs(self.variables.clone()).current_dir(&self.folder);
        let output = command.kill_on_drop(true).output();
        tokio::time::timeout(PATIENCE, output).await.expect("it hangs").unwrap()
    }

    /// Its report, which must show a clean run.
    pub async fn succeeds(&self, arguments: &str) -> String {
        let output = self.run(arguments).await;
        assert!(output.status.success(), "{output:?}");
        let report = String::from_utf8(output.stdout).unwrap();
        assert!(report.contains(", 0 of tensors\nobjects left alive: 0\n"), "{report}");
        report
    }

    /// Checks that it fails with one line that has each of `mentions`.
    pub async fn fails(&self, arguments: &str, mentions: &[&str]) {
        let output = self.run(arguments).await;
        assert_eq!(output.status.code(), Some(1), "{output:?}");
        let line = String::from_utf8(output.stderr).unwrap();
        assert!(line.starts_with("error: ") && line.lines().count() == 1, "{line}");
        assert!(mentions.iter().all(|text| line.contains(text)), "{line:?} lacks {mentions:?}");
    }

    /// Checks that `out` has one file for each generator and the trainer's, with exactly the tensors of `model`.
    pub fn assert_saved(&self, generators: usize, model: &Path) {
        assert_eq!(fs::read_dir(self.path("out")).unwrap().count(), generators + 1);
        let model = fs::read(model).unwrap();
        let model = SafeTensors::deserialize(&model).unwrap();
        for actor in (0..generators).map(|k| format!("generator-{k}")).chain(["trainer".into()]) {
            let saved = fs::read(self.path(&format!("out/{actor}.safetensors"))).unwrap();
            let saved = SafeTensors::deserialize(&saved).unwrap();
            assert_eq!(saved.len(), model.len());
            for (name, tensor) in model.iter() {
                assert!(saved.tensor(name).unwrap() == tensor, "{actor} has another {name}");
            }
        }
    }
}

/// Tensors of several types and sizes, among them a 0-d one and one with no elements.
pub fn small_model() -> Vec<u8> {
    let tensors: [(&str, Dtype, &[usize]); 8] = [
        ("embedding", Dtype::F32, &[300, 1000]),
        ("layer.0.weight", Dtype::BF16, &[7, 5, 3]),
        ("layer.0.scale", Dtype::F64, &[]),
        ("layer.1.weight", Dtype::F8_E4M3, &[33]),
        ("mask", Dtype::BOOL, &[5]),
        ("odd bytes é", Dtype::U8, &[3]),
        ("packed", Dtype::F4, &[3, 6]),
        ("unused", Dtype::I64, &[0, 4]),
    ];
    let bytes = tensors.map(|(name, dtype, shape)| {
        let len = shape.iter().product::<usize>() * dtype.bitsize() / 8;
        let modulus = if dtype == Dtype::BOOL { 2 } else { 251 };
        Vec::from_iter((0..len).map(|i| ((i + name.len()) % modulus) as u8))
    });
    let views = tensors.iter().zip(&bytes).map(|(&(name, dtype, shape), bytes)| {
        (name, TensorView::new(dtype, shape.to_vec(), bytes).unwrap())
    });
    safetensors::serialize(views, None).unwrap()
}
