//! What a file's name says, by the conventions of `transformers` and `diffusers`.

pub const EXTENSION: &str = ".safetensors";
pub const WEIGHTS: &str = "model.safetensors";
pub const INDEX: &str = "model.safetensors.index.json";

/// What may follow a model's name after a dot, to mark another form of the same model.
const VARIANTS: [&str; 7] = ["fp8", "fp16", "bf16", "fp32", "ema", "non_ema", "ema_only"];

/// Such as the `._model.safetensors` that macOS adds to a copy, or a save's temporary file.
pub fn is_hidden(name: &str) -> bool {
    name.starts_with('.')
}

pub fn is_weights(name: &str) -> bool {
    name.ends_with(EXTENSION)
}

/// A variant's index is `model.safetensors.index.fp16.json` or `model.fp16.safetensors.index.json`.
pub fn is_index(name: &str) -> bool {
    name.contains(".safetensors.index.") && name.ends_with(".json")
}

pub fn is_another_format(name: &str) -> bool {
    let extensions = [".bin", ".pt", ".pth", ".ckpt", ".gguf", ".h5", ".msgpack", ".onnx"];
    extensions.iter().any(|extension| name.ends_with(extension))
}

/// A file's or an index's name without its variant, and whether it had one.
pub fn model_of(name: &str) -> (String, bool) {
    let is_variant = |part: &&str| VARIANTS.contains(part);
    let parts = name.split('.').filter(|part| !["safetensors", "index", "json"].contains(part));
    let (variants, model): (Vec<_>, Vec<_>) = parts.partition(is_variant);
    (model.join("."), !variants.is_empty())
}

pub fn shard(number: usize, count: usize) -> String {
    format!("model-{number:05}-of-{count:05}{EXTENSION}")
}

/// The number and the count in a name like `model-00001-of-00003.safetensors`.
pub fn shard_numbers(name: &str) -> Option<(usize, usize)> {
    let (before, after) = name.rsplit_once("-of-")?;
    let number = before.rsplit(|c: char| !c.is_ascii_digit()).next()?;
    let count = after.split(|c: char| !c.is_ascii_digit()).next()?;
    // Shards' numbers are padded, and `epoch-3-of-10` is a whole model.
    (number.len() >= 4).then_some((number.parse().ok()?, count.parse().ok()?))
}

pub fn is_one_of_several(name: &str) -> bool {
    shard_numbers(name).is_some_and(|(_, count)| count > 1)
}
