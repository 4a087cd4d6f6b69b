//! How long about 100 MB of plain data takes to be published and read again, in Stayput's encoding
//! and in two libraries'. Run it with `cargo bench -p stayput-gpu-objects`.

use std::hint::black_box;
use std::time::Instant;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use stayput_gpu_objects::{BoxError, Envelope, Tensor};

const ROUNDS: usize = 7;

#[derive(Serialize, Deserialize)]
struct Transition {
    episode: u64,
    action: u32,
    reward: f32,
    done: bool,
    observation: Vec<f32>,
}

#[derive(Serialize, Deserialize)]
struct Document {
    id: u64,
    score: f64,
    title: String,
}

#[derive(Serialize, Deserialize)]
struct Point {
    x: f32,
    y: f32,
    z: f32,
}

/// A large value's bytes are copied to shared memory, whoever has written them.
fn shared(bytes: Vec<u8>) -> Tensor {
    Tensor::from_slice(&[bytes.len()], &bytes).expect("there is room")
}

fn compare<T: Serialize + DeserializeOwned>(name: &str, value: T) {
    let ways: [&dyn Fn() -> Result<T, BoxError>; 3] = [
        &|| Ok(Envelope::encode::<_, BoxError>(&value)?.decode()?),
        &|| Ok(postcard::from_bytes(shared(postcard::to_stdvec(&value)?).as_bytes()?)?),
        &|| Ok(rmp_serde::from_slice(shared(rmp_serde::to_vec_named(&value)?).as_bytes()?)?),
    ];
    let mut times = [const { Vec::new() }; 3];
    for (way, round_trip) in ways.iter().enumerate().cycle().take(3 * ROUNDS) {
        let start = Instant::now();
        let copy = black_box(round_trip().expect("it decodes"));
        times[way].push(start.elapsed().as_millis());
        drop(copy);
    }
    let [ours, postcard, rmp] = times.map(|mut times| *times.select_nth_unstable(ROUNDS / 2).1);
    println!("| {name} | {ours} | {postcard} | {rmp} |");
}

fn many<T>(count: usize, make: impl FnMut(usize) -> T) -> Vec<T> {
    (0..count).map(make).collect()
}

fn main() {
    use fastrand::{alphabetic, f32, f64, u8, u32};
    fastrand::seed(1);
    println!("| Median, ms | Stayput | postcard | rmp-serde |\n|---|---|---|---|");
    compare("one string", "0123456789".repeat(10_000_000));
    compare("bytes", many(100_000_000, |_| u8(..)));
    compare("floats", many(25_000_000, |_| f32()));
    compare("token ids", many(25_000_000, |_| u32(..50_257)));
    let transition = |at| Transition {
        episode: at as u64 / 100,
        action: u32(..4),
        reward: f32(),
        done: at % 100 == 99,
        observation: many(16, |_| f32()),
    };
    compare("structs with 16 floats", many(1_250_000, transition));
    let title = || String::from_iter((0..24).map(|_| alphabetic()));
    compare(
        "structs with text",
        many(2_500_000, |at| Document { id: at as u64, score: f64(), title: title() }),
    );
    compare("structs of 3 floats", many(8_333_333, |_| Point { x: f32(), y: f32(), z: f32() }));
}
