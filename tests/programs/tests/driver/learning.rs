//! The examples that need no model: `rl_loop` and `graph_features`.

use safetensors::Dtype;
use safetensors::tensor::TensorView;

use crate::example::{computed_on, devices, fails, succeeds};

const RL_LOOP: &str = env!("CARGO_BIN_EXE_rl-loop-example");
const GRAPH_FEATURES: &str = env!("CARGO_BIN_EXE_graph-features-example");

#[tokio::test]
async fn the_learner_learns_to_balance_the_pole_although_a_rollout_actor_is_killed() {
    for device in devices() {
        let (report, said) = succeeds(RL_LOOP, &["--device", device]).await;
        computed_on(device, &said);
        let steps = |line: &str| line.strip_suffix(" steps")?.rsplit(' ').next()?.parse().ok();
        let steps: Vec<u32> = report.lines().filter_map(steps).collect();
        assert!(steps[0] < 40 && steps[steps.len() - 1] >= 475, "{report}");
        assert!(report.contains("round 5: killed a rollout actor\n"), "{report}");
    }
}

#[tokio::test]
async fn samplers_gather_the_right_features_from_2_4_million_rows() {
    let (report, _) = succeeds(GRAPH_FEATURES, &["--batches", "2"]).await;
    assert!(report.starts_with("table: 2400000 rows of 100, 960 MB;"), "{report}");
    assert_eq!(report.matches("its last batch is right").count(), 4, "{report}");
}

#[tokio::test]
async fn samplers_gather_from_a_file_on_another_node_and_from_a_gpu() {
    let (file, bytes) = (tempfile::NamedTempFile::new().unwrap(), Vec::from_iter(0..=254u8));
    let bytes = bytes.repeat(5000);
    let features = TensorView::new(Dtype::F16, vec![bytes.len() / 6, 3], &bytes).unwrap();
    std::fs::write(&file, safetensors::serialize([("x", features)], None).unwrap()).unwrap();
    let common = ["--features", file.path().to_str().unwrap(), "--batches=1", "--samplers=1"];
    for device in devices() {
        let place = if device == "cpu" { "--remote" } else { "--budget-mib=1" };
        let arguments = [&common[..], &["--device", device, place]].concat();
        let (report, _) = succeeds(GRAPH_FEATURES, &arguments).await;
        assert!(report.contains(&format!(" rows on {device}")), "{report}");
        assert!(report.ends_with("its last batch is right\n"), "{report}");
    }
    fails(GRAPH_FEATURES, &["--features", "no-such-file"], "no-such-file").await;
    fails(GRAPH_FEATURES, &["--rows", "0"], "the table is empty").await;
}
