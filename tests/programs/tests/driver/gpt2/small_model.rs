//! A GPT-2 of four narrow layers with made-up weights, whose words are the numbers below 50.

use std::fs;

use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::json;
use tempfile::TempDir;

const WIDTH: usize = 16;
const WORDS: usize = 50;
const POSITIONS: usize = 40;
const LAYERS: usize = 4;

fn shapes() -> Vec<(String, Vec<usize>)> {
    let mut parts = vec![("ln_f".to_owned(), vec![WIDTH])];
    for layer in 0..LAYERS {
        let own = [
            ("ln_1", vec![WIDTH]),
            ("ln_2", vec![WIDTH]),
            ("attn.c_attn", vec![WIDTH, 3 * WIDTH]),
            ("attn.c_proj", vec![WIDTH, WIDTH]),
            ("mlp.c_fc", vec![WIDTH, 4 * WIDTH]),
            ("mlp.c_proj", vec![4 * WIDTH, WIDTH]),
        ];
        parts.extend(own.map(|(name, shape)| (format!("h.{layer}.{name}"), shape)));
    }
    let mut all = vec![("wte.weight".into(), vec![WORDS, WIDTH])];
    all.push(("wpe.weight".into(), vec![POSITIONS, WIDTH]));
    for (name, shape) in parts {
        all.push((format!("{name}.bias"), vec![shape[shape.len() - 1]]));
        all.push((format!("{name}.weight"), shape));
    }
    all
}

/// Writes it into a folder of its own.
pub fn small_model() -> TempDir {
    let (folder, mut state) = (TempDir::new().unwrap(), 1u64);
    let write = |name: &str, bytes: Vec<u8>| fs::write(folder.path().join(name), bytes).unwrap();
    let mut draw = |name: &str| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        // With no bias, the next token depends on all before it.
        let number = if name.ends_with("bias") { 0.0 } else { (state >> 40) as f32 / 8e6 - 1.0 };
        number.to_le_bytes()
    };
    let mut fill = |(name, shape): (String, Vec<usize>)| {
        let bytes = Vec::from_iter((0..shape.iter().product()).flat_map(|_: usize| draw(&name)));
        (name, shape, bytes)
    };
    let weights = Vec::from_iter(shapes().into_iter().map(&mut fill));
    let views = weights.iter().map(|(name, shape, bytes)| {
        (name, TensorView::new(Dtype::F32, shape.clone(), bytes).unwrap())
    });
    write("model.safetensors", safetensors::serialize(views, None).unwrap());

    let config = json!({
        "n_layer": LAYERS, "n_positions": POSITIONS, "n_head": 2, "n_embd": WIDTH,
        "layer_norm_epsilon": 1e-5,
    });
    write("config.json", config.to_string().into());
    let words = serde_json::Map::from_iter((0..WORDS).map(|id| (id.to_string(), id.into())));
    let tokenizer = json!({
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": words, "unk_token": "0"},
    });
    write("tokenizer.json", tokenizer.to_string().into());
    folder
}
