//! Shards, metadata, and saving over an older model.

use std::collections::BTreeMap;
use std::fs::{self, File};

use serde_json::json;
use stayput_gpu_objects::safetensors::{Checkpoint, Save, load, save};
use stayput_gpu_objects::{DType, Tensor};
use tempfile::TempDir;

use crate::{INDEX, SHARDS, assert_refused, listing, model, sharded};

#[test]
fn shards_are_filled_in_order_and_a_large_tensor_gets_its_own() {
    let tensors = [("a", 4), ("b", 6), ("c", 50), ("d", 1)];
    let tensors = tensors.map(|(name, len)| (name, Tensor::zeros(DType::U8, &[len]).unwrap()));
    let parent = TempDir::new().unwrap();
    let folder = parent.path().join("new/step-1");
    Save::new().shard_bytes(10).write(&folder, &BTreeMap::from(tensors)).unwrap();
    assert_eq!(listing(&folder), [&SHARDS[..], &[INDEX]].concat());
    let index: serde_json::Value =
        serde_json::from_slice(&fs::read(folder.join(INDEX)).unwrap()).unwrap();
    let weight_map = json!({ "a": SHARDS[0], "b": SHARDS[0], "c": SHARDS[1], "d": SHARDS[2] });
    assert_eq!(index, json!({ "metadata": { "total_size": 61 }, "weight_map": weight_map }));
}

#[test]
fn a_save_replaces_the_old_model_in_any_form_and_keeps_its_metadata_and_other_files() {
    let folder = TempDir::new().unwrap();
    let (file, others) =
        (folder.path().join("model.safetensors"), ["config.json", "l.safetensors"]);
    others.iter().for_each(|name| fs::write(folder.path().join(name), "").unwrap());
    let metadata = BTreeMap::from([("format".to_owned(), "pt".to_owned())]);
    Save::new().metadata(&metadata).write(&file, &model(0)).unwrap();
    let forms = [(None, 1), (Some(8), 4), (Some(8), 4), (Some(16), 3), (None, 1)];
    for (value, (shard_bytes, files)) in (1..).zip(forms) {
        let old = Checkpoint::open(&folder).unwrap();
        match shard_bytes {
            Some(bytes) => Save::new().shard_bytes(bytes).write(&folder, &model(value)).unwrap(),
            None => save(&file, &model(value)).unwrap(),
        }
        let new = Checkpoint::open(&folder).unwrap();
        assert_eq!((new.load_all(), new.metadata()), (Ok(model(value)), &metadata));
        assert_eq!(old.load_all(), Ok(model(value - 1)));
        let names = listing(&folder);
        assert!(names[..2] == others && names.len() == 2 + files, "{names:?}");
    }
    Save::new().metadata(BTreeMap::<String, String>::new()).write(&file, &model(0)).unwrap();
    assert!(Checkpoint::open(file).unwrap().metadata().is_empty());
}

#[test]
fn an_index_of_the_one_file_does_not_outlast_it() {
    let folder = TempDir::new().unwrap();
    let (file, tensor) = (folder.path().join("model.safetensors"), &model(1)["a"]);
    save(&file, [("a", tensor)]).unwrap();
    fs::write(folder.path().join(INDEX), r#"{"weight_map":{"a":"model.safetensors"}}"#).unwrap();
    assert_eq!(load(&file).unwrap().len(), 1);
    save(&file, &model(2)).unwrap();
    assert_eq!(load(&folder), Ok(model(2)));
}

#[test]
fn a_reader_never_sees_a_mix_of_two_saves() {
    let folder = sharded();
    std::thread::scope(|scope| {
        let saves = scope.spawn(|| {
            (2..40).for_each(|k| Save::new().shard_bytes(8).write(&folder, &model(k)).unwrap());
        });
        while !saves.is_finished() {
            match load(folder.path().join(INDEX)) {
                Ok(seen) => assert_eq!(seen, model(seen["a"].as_bytes().unwrap()[0])),
                starved => assert_refused(starved, &["replaced faster"]),
            }
        }
    });
    assert_eq!(load(&folder), Ok(model(39)));
}

#[test]
fn a_save_that_fails_leaves_the_old_model_alone() {
    let (folder, new) = (sharded(), model(2));
    let shards = Save::new().shard_bytes(8);
    assert_refused(Save::new().shard_bytes(0).write(&folder, &new), &["shard_bytes is 0"]);
    assert_refused(shards.write(&folder, new.iter().take(0)), &["no tensors"]);
    assert_refused(shards.write(folder.path().join(INDEX), &new), &["name a folder"]);
    assert_refused(save(&folder, &new), &["shard_bytes"]);
    let too_large = new["a"].broadcast_to(&[1 << 50, 2, 4]).unwrap();
    assert_refused(shards.write(&folder, [("a", &new["a"]), ("b", &too_large)]), &["of memory"]);
    let lock = File::open(&folder).unwrap();
    lock.lock().unwrap();
    assert_refused(shards.write(&folder, &new), &["another save"]);
    assert_eq!(listing(&folder), [&SHARDS[..], &[INDEX]].concat());
    assert_eq!(load(&folder), Ok(model(1)));
}
