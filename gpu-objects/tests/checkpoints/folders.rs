//! What a path stands for.

use std::fs;
use std::os::unix::fs::symlink;

use stayput_gpu_objects::DType;
use stayput_gpu_objects::safetensors::{Checkpoint, choose_file, load, save};
use tempfile::TempDir;

use crate::{INDEX, SHARDS, assert_refused, listing, model, sharded};

#[test]
fn a_folder_and_its_index_stand_for_all_the_shards() {
    let folder = sharded();
    assert_eq!(load(&folder), Ok(model(1)));
    assert_eq!(load(folder.path().join(INDEX)), Ok(model(1)));
    let checkpoint = Checkpoint::open(&folder).unwrap();
    let expected = ["a", "b", "c"].map(|name| (name, DType::U8, &[2, 4][..]));
    assert_eq!(Vec::from_iter(checkpoint.iter()), expected);
    assert_eq!(checkpoint.path(), folder.path().join(INDEX));
    assert_refused(checkpoint.load("d"), &[INDEX, "no tensor \"d\""]);
}

#[test]
fn the_first_file_of_each_listing_is_its_model() {
    for files in [
        "adapter_model.safetensors adapter_config.json training_args.bin",
        "lora.safetensors ._lora.safetensors ._model.safetensors.index.json",
        "model.safetensors adapter_model.safetensors checkpoint-5/model.safetensors",
        "model.safetensors model.safetensors.index.fp16.json model.fp16-00001-of-00002.safetensors",
        "model.safetensors.index.json model.safetensors consolidated.safetensors",
        "model.safetensors.index.json other.safetensors.index.json",
        "unet.safetensors unet.fp16.safetensors unet.non_ema.safetensors",
        "unet.fp16.safetensors unet.bin",
        "unet.safetensors.index.json unet.fp16.safetensors.index.json",
        "unet.safetensors.index.fp16.json unet.fp16-00001-of-00002.safetensors",
        "model-00001-of-00001.safetensors",
        "epoch-3-of-10.safetensors",
    ] {
        assert_eq!(choose_file("m", files.split(' ')).ok(), files.split(' ').next());
    }
}

#[test]
fn a_folder_without_exactly_one_model_says_what_it_has() {
    for (files, cause) in [
        ("v1.safetensors v1.5.safetensors", "one of v1.5.safetensors, v1.safetensors"),
        ("m.fp16.safetensors m.bf16.safetensors", "one of m.bf16.safetensors, m.fp16.safetensors"),
        ("a.safetensors.index.json b.safetensors.index.json", "several models"),
        ("model-00001-of-00002.safetensors", "no *.safetensors.index.json"),
        ("model-00001-of-00002.safetensors lora.safetensors", "several models"),
        ("model_index.json unet/a.safetensors vae/a.safetensors", "one of unet, vae"),
        ("config.json pytorch_model.bin", "only pytorch_model.bin in another format"),
        ("a.pt q4.gguf", "only a.pt, q4.gguf"),
        ("config.json ._model.safetensors", "no .safetensors file"),
    ] {
        let folder = TempDir::new().unwrap();
        for path in files.split(' ').map(|file| folder.path().join(file)) {
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, "").unwrap();
        }
        assert_refused(load(&folder), &[cause]);
    }
}

#[test]
fn links_to_blobs_are_followed_and_keep_their_neighbours() {
    let (blobs, snapshot) = (sharded(), TempDir::new().unwrap());
    for (number, name) in listing(&blobs).iter().enumerate() {
        let blob = blobs.path().join(number.to_string());
        fs::rename(blobs.path().join(name), &blob).unwrap();
        symlink(blob, snapshot.path().join(name)).unwrap();
    }
    assert_eq!(load(&snapshot), Ok(model(1)));
    assert_refused(load(snapshot.path().join(SHARDS[0])), &[INDEX]);
    fs::remove_file(blobs.path().join("1")).unwrap();
    assert_refused(load(&snapshot), &["lacks 1 of its 3 shards", SHARDS[1]]);
}

#[test]
fn one_shard_is_read_only_on_purpose() {
    let folder = sharded();
    let [index, shard, plain] = [INDEX, SHARDS[0], "x.safetensors"].map(|n| folder.path().join(n));
    fs::copy(&shard, &plain).unwrap();
    assert_eq!(load(&plain).unwrap().len(), 1);
    let text = fs::read_to_string(&index).unwrap();
    fs::write(&index, text.replace(SHARDS[0], "./x.safetensors")).unwrap();
    assert_refused(load(&plain), &["3 shards", INDEX, "open_shard"]);
    assert_refused(load(&shard), &["3 shards", "name a folder", "open_shard"]);
    assert_eq!(Checkpoint::open_shard(shard).unwrap().load("a"), Ok(model(1)["a"].clone()));
}

#[test]
fn a_bad_index_is_refused_with_its_fault() {
    let folder = sharded();
    let index = folder.path().join(INDEX);
    let text = fs::read_to_string(&index).unwrap();
    for (text, cause) in [
        (text.replace("\"b\"", "\"d\""), "tensor \"d\" in model-00002"),
        (text.replace("\"a\"", "\"x\"").replace("\"b\"", "\"a\""), "but that is in model-00001"),
        (text.replace(SHARDS[1], "../other.safetensors"), "not inside"),
        (text.replace(SHARDS[1], "/other.safetensors"), "not inside"),
        (text.replace(SHARDS[1], ""), "not inside"),
        (text[..40].to_owned(), "not a safetensors index"),
        ("{}".to_owned(), "weight_map"),
        (r#"{"weight_map":{}}"#.to_owned(), "names no tensor"),
    ] {
        fs::write(&index, text).unwrap();
        assert_refused(load(&folder), &[INDEX, cause]);
    }
    fs::write(&index, format!("\u{feff}{text}")).unwrap();
    assert_eq!(load(&folder), Ok(model(1)));
}

#[test]
fn a_shard_with_more_than_the_index_gives_it_is_refused() {
    let (folder, tensor) = (sharded(), &model(1)["a"]);
    for (extra, cause) in [("a", "\"a\" is also in"), ("d", "\"d\" in no shard")] {
        save(folder.path().join(SHARDS[1]), [("b", tensor), (extra, tensor)]).unwrap();
        assert_refused(load(&folder), &[cause, SHARDS[1]]);
    }
}
