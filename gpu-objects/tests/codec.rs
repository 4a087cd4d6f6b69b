//! Any value comes back from its envelope as it was, and damaged bytes never panic.

use std::collections::BTreeMap;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde::{Deserialize, Serialize};
use serde_json::json;
use stayput_gpu_objects::{BoxError, Envelope, Tensor, from_plain, to_plain};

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
    Options(Option<Option<Option<()>>>, u128),
    Lists(Vec<u8>, Vec<[i8; 9]>, Vec<Loose>),
    Sparse(Vec<Sparse>),
}

/// Its elements start and end runs at any place.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
enum Loose {
    Byte(u8),
    Wide(i64),
    Float(f64),
    List(Vec<f64>),
    Maybe { inner: Option<Option<u8>> },
}

macro_rules! sparse {
    ($($field:ident)*) => {
        /// It has more shapes than a list can number.
        #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
        struct Sparse { $(#[serde(skip_serializing_if = "Option::is_none")] $field: Option<u8>),* }

        fn sparse(bits: u16) -> Sparse {
            let mut fields = (0..).map(|at| (bits >> at & 1 == 1).then_some(at));
            Sparse { $($field: fields.next().flatten()),* }
        }
    };
}

sparse!(a b c d e f g h i j);

fn loose() -> impl Strategy<Value = Loose> {
    prop_oneof![
        any::<u8>().prop_map(Loose::Byte),
        (i64::MIN..0, 0..63).prop_map(|(number, shift)| Loose::Wide(number >> shift)),
        (-1e9..1e9).prop_map(Loose::Float),
        prop::collection::vec(-1e9..1e9, 0..12).prop_map(Loose::List),
        any::<Option<Option<u8>>>().prop_map(|inner| Loose::Maybe { inner }),
    ]
}

fn tensor() -> impl Strategy<Value = Value> + Clone {
    let make = |bytes: Vec<u8>| Value::Tensor(Tensor::from_slice(&[bytes.len()], &bytes).unwrap());
    prop::collection::vec(any::<u8>(), 0..5).prop_map(make)
}

fn value(special: impl Strategy<Value = Value> + 'static) -> impl Strategy<Value = Value> {
    let leaf = prop_oneof![
        special,
        any::<(Option<Option<Option<()>>>, u128)>()
            .prop_map(|(options, wide)| Value::Options(options, wide)),
        (any::<(Vec<u8>, Vec<[i8; 9]>)>(), prop::collection::vec(loose(), 0..100))
            .prop_map(|((bytes, arrays), loose)| Value::Lists(bytes, arrays, loose)),
        prop::collection::vec(any::<u16>().prop_map(sparse), 0..400).prop_map(Value::Sparse),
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
        let mut bytes = to_plain(&value).unwrap();
        prop_assert!(decode(&bytes[..at.index(bytes.len())]).is_err());
        prop_assert!(decode(&[&bytes[..], &[byte]].concat()).is_err());
        *at.get_mut(&mut bytes) = byte;
        let _ = decode(&bytes);
    }
}

#[test]
fn another_library_reads_what_has_no_long_list_and_writes_what_is_read() {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Plain {
        value: Value,
        numbers: (u8, i8, f64, Vec<i64>),
        map: BTreeMap<String, Option<Pair>>,
    }
    let numbers = (0..63).map(|shift| (1i64 << shift) * if shift % 2 == 0 { 1 } else { -1 });
    let plain = Plain {
        value: Value::List(vec![Value::Nothing, Value::Text("é".repeat(40_000))]),
        numbers: (200, -100, 0.1, numbers.collect()),
        map: (0..20).map(|at| ("k".repeat(at * 9), (at > 0).then_some(Pair(-1, 'é')))).collect(),
    };
    assert_eq!(rmp_serde::from_slice::<Plain>(&to_plain(&plain).unwrap()).unwrap(), plain);
    assert_eq!(from_plain(&rmp_serde::to_vec_named(&plain).unwrap()), Ok(plain));
    let pair = rmp_serde::from_slice::<serde_json::Value>(&to_plain(&sparse(5)).unwrap());
    assert_eq!(pair.unwrap(), json!({"a": 0, "c": 2}));
}

#[test]
fn a_value_of_another_type_is_an_error_that_names_the_field() {
    #[derive(Debug, Deserialize)]
    #[allow(dead_code)]
    struct Wanted {
        count: u8,
        rate: f32,
        pair: (u8, u8),
    }
    #[derive(Clone, Serialize)]
    struct Given<A, B, C> {
        count: A,
        rate: B,
        #[serde(skip_serializing_if = "Option::is_none")]
        pair: Option<C>,
    }
    fn check(given: impl Serialize + Clone, field: &str, reason: &str) {
        for len in [1, 100] {
            let lists = BTreeMap::from([("all", vec![given.clone(); len])]);
            let read = from_plain::<BTreeMap<String, Vec<Wanted>>>(&to_plain(&lists).unwrap());
            let error = read.unwrap_err();
            assert!(error.field() == field && error.reason().contains(reason), "{error}");
        }
    }
    let pair = Some((1, 2));
    check(Given { count: 256, rate: 0f32, pair }, "all.count", "256");
    check(Given { count: -1, rate: 0f32, pair }, "all.count", "-1");
    check(Given { count: 1f32, rate: 0f32, pair }, "all.count", "an f32");
    check(Given { count: 1, rate: 0.1f64, pair }, "all.rate", "an f64");
    check(Given { count: 1, rate: 0f32, pair: Some((1, 2, 3)) }, "all.pair", "length 3");
    check(Given { count: 1, rate: 0f32, pair: None::<()> }, "all", "missing field `pair`");
    check((1, 0f32, (1, 2)), "all", "invalid type: sequence");
}

#[test]
fn nesting_is_limited_alike_on_both_sides() {
    let nest = |depth| (0..depth).fold(json!(0), |inner, _| json!([inner]));
    assert_eq!(from_plain(&to_plain(&nest(128)).unwrap()), Ok(nest(128)));
    assert!(to_plain(&nest(129)).unwrap_err().reason().contains("more than 128 deep"));
    let error = from_plain::<serde_json::Value>(&[0x91; 100_000]).unwrap_err();
    assert!(error.reason().contains("more than 128 deep"), "{error}");
}

#[test]
fn a_tensor_in_a_users_own_format_is_an_error() {
    struct AsJson(Tensor);
    impl Serialize for AsJson {
        fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
            serde_json::to_string(&self.0).map_err(serde::ser::Error::custom)?.serialize(to)
        }
    }
    let value = AsJson(Tensor::full(&[1], 0u8).unwrap());
    let error = Envelope::encode::<_, BoxError>(&value).unwrap_err();
    assert!(error.to_string().contains("only serializes in a call"), "{error}");
}
