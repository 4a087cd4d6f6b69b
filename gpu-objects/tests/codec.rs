//! Any value comes back from its envelope as it was, and damaged bytes never panic.

use std::collections::BTreeMap;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde::{Deserialize, Serialize};
use stayput_gpu_objects::{BoxError, Envelope, Tensor};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Unit;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Pair(i8, char);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Wrapper(Option<Box<Value>>);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
enum Value {
    Nothing,
    Text(String),
    Numbers(u64, i128, f32, bool),
    Fields { unit: Unit, pair: Pair, array: [u16; 3] },
    Tensor(Tensor),
    List(Vec<Value>),
    Map(BTreeMap<i32, Value>),
    Wrapped(Wrapper),
    Tuple(Box<(Value, Value)>),
}

fn tensor() -> impl Strategy<Value = Value> + Clone {
    let make = |bytes: Vec<u8>| Value::Tensor(Tensor::from_slice(&[bytes.len()], &bytes).unwrap());
    prop::collection::vec(any::<u8>(), 0..5).prop_map(make)
}

fn value(special: impl Strategy<Value = Value> + 'static) -> impl Strategy<Value = Value> {
    let leaf = prop_oneof![
        special,
        any::<String>().prop_map(Value::Text),
        (any::<(u64, i128, bool)>(), -1e9f32..1e9)
            .prop_map(|((a, b, flag), c)| Value::Numbers(a, b, c, flag)),
        any::<(i8, char, [u16; 3])>().prop_map(|(a, b, array)| Value::Fields {
            unit: Unit,
            pair: Pair(a, b),
            array
        }),
    ];
    leaf.prop_recursive(4, 40, 4, |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..4).prop_map(Value::List),
            prop::collection::btree_map(any::<i32>(), inner.clone(), 0..4).prop_map(Value::Map),
            prop::option::of(inner.clone()).prop_map(|v| Value::Wrapped(Wrapper(v.map(Box::new)))),
            (inner.clone(), inner).prop_map(|pair| Value::Tuple(Box::new(pair))),
        ]
    })
}

fn encode(value: &impl Serialize) -> Envelope {
    Envelope::encode::<_, BoxError>(value).unwrap()
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(5),
        failure_persistence: None,
        ..Default::default()
    })]

    #[test]
    fn a_value_decodes_as_it_was(value in value(tensor())) {
        prop_assert_eq!(encode(&value).decode(), Ok(value));
    }

    #[test]
    fn the_parts_of_nested_tuples_decode_as_they_were(
        values in prop::collection::vec(value(tensor()), 4),
        padding_bytes in prop::sample::select(vec![0, 40_000]),
    ) {
        let [a, b, c, d] = values.try_into().unwrap();
        let padding = "x".repeat(padding_bytes);
        let outer = encode(&(&a, (&b, (&padding, &c)), &d)).split(3).unwrap();
        let middle = outer[1].split(2).unwrap();
        let inner = middle[1].split(2).unwrap();
        prop_assert_eq!(inner[0].decode(), Ok(padding));
        for (part, value) in [(&outer[0], a), (&middle[0], b), (&inner[1], c), (&outer[2], d)] {
            prop_assert_eq!(part.decode(), Ok(value));
            prop_assert!(part.split(2).is_none());
        }
    }

    #[test]
    fn bytes_cut_short_or_extended_are_an_error_and_changed_ones_do_not_panic(
        value in value(Just(Value::Nothing)),
        (at, byte) in any::<(prop::sample::Index, u8)>(),
    ) {
        let decode = |bytes: &[u8]| Envelope::from_inline(bytes.into(), Default::default(), vec![]).decode::<Value>();
        let mut bytes = encode(&value).as_inline().unwrap().to_vec();
        prop_assert!(decode(&bytes[..at.index(bytes.len())]).is_err());
        prop_assert!(decode(&[&bytes[..], &[byte]].concat()).is_err());
        *at.get_mut(&mut bytes) = byte;
        let _ = decode(&bytes);
    }
}
