use std::collections::BTreeSet;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use stayput_gpu_objects::ObjectId;
use stayput_transports::link::Peer;

use super::*;
use crate::StoreError;
use crate::membership::{Dismissal, Entrant, Frame, FromNode, Roll, Up};
use crate::placement::{Capacity, Demand, Packing, ReservationId};
use crate::*;

const DETECTION: Duration = Duration::from_secs(5);
/// A line for each record: its key and its value, in hexadecimal.
const FIXTURES: [&str; FORMAT as usize] = [
    include_str!("format-1.txt"),
    include_str!("format-2.txt"),
    include_str!("format-3.txt"),
    include_str!("format-4.txt"),
];

fn id(bits: u64) -> ProcessId {
    ProcessId::from_bits(bits)
}

/// A cluster with a record in every table.
fn sample() -> Changes {
    let mut roll = Roll::load(&Records::new(), DETECTION).unwrap();
    roll.handle_version(5);
    let (node, lost, driver, supervisor, stranded) = (id(1), id(2), id(3), id(4), id(5));
    let demand =
        |cpus: f64| Demand { resources: [("cpu".into(), cpus)].into(), ..Demand::default() };
    for (member, name) in [(node, "a"), (lost, "b")] {
        let devices = [("cuda".into(), Ok(vec!["0".into()]))].into();
        let capacity = Capacity {
            name: name.into(),
            resources: demand(4.0).resources,
            devices,
            ..Capacity::default()
        };
        let address = Ipv4Addr::LOCALHOST.into();
        let entrant = Entrant::Node { capacity, address, former: None, is_beside_head: false };
        roll.handle_join(member, entrant).unwrap();
    }
    roll.handle_join(driver, Entrant::Driver(JobSpec { name: "job".into(), ..JobSpec::default() }))
        .unwrap();

    let peer =
        |id| Arc::new(Peer { id, name: "it".into(), address: (Ipv4Addr::LOCALHOST, 9).into() });
    let claim =
        |place| Claim { label: "Keeper".into(), demand: demand(1.0), place, ..Claim::default() };
    let supervise = |supervisor, node: &str| {
        let spec = SpawnSpec {
            claim: claim(Place::OnNode(node.into())),
            env: Vec::new(),
            is_detached: true,
        };
        let (recipe, backoff, gang, follows) =
            (Arc::from(*b"recipe"), DETECTION, Vec::new(), Vec::new());
        Query::Supervise(Box::new(Supervision {
            supervisor,
            spec,
            recipe,
            max_restarts: 3,
            backoff,
            gang,
            follows,
        }))
    };
    let name = |name: &str| Name { namespace: "default".into(), name: name.into() };
    let gpu = Demand { accelerator: Some(("cuda".into(), 0.5)), ..demand(2.0) };
    let queries = [
        supervise(supervisor, "a"),
        supervise(stranded, "b"),
        Query::Reserve(ReservationId(7), vec![gpu], Packing::Pack),
        Query::Booking(claim(Place::Bundle(ReservationId(7), None))),
        Query::Name { name: name("kept"), claim: true },
        Query::Name { name: name("claimed"), claim: true },
    ];
    let ask = |(number, query)| ToHead::Ask(QueryId(number), Box::new(query));
    let named = Named { peer: peer(supervisor), actor: ObjectId::new(supervisor, 0) };
    let Query::Supervise(mut terms) = supervise(stranded, "a") else { unreachable!() };
    terms.spec.claim.demand = Demand::default();
    let replace = ask((7, Query::Replace { terms, only_if_stuck: false }));
    let last = [ToHead::Register(name("kept"), named), ask((6, Query::Drain("b".into()))), replace];
    let of_driver = (0..).zip(queries).map(ask).chain(last);
    for (number, message) in (0..).zip(of_driver) {
        roll.handle_frame(driver, Frame::Letter { number, ack: 0, message: Up::Client(message) });
    }
    let (worker, checkpoint) = (supervisor.derive(0), Query::Checkpoint(Arc::from(*b"step 1")));
    for (number, said) in
        (0..).zip([ToHead::Ready(peer(worker)), ToHead::Constructed, ask((0, checkpoint))])
    {
        let message = Up::Node(FromNode::Message(worker, said));
        roll.handle_frame(node, Frame::Letter { number, ack: 0, message });
    }
    roll.handle_beacon(node, (Ipv4Addr::LOCALHOST, 9).into());
    roll.dismiss(lost, Dismissal::Silent);
    let mut changes = roll.poll_save().unwrap();
    changes.set(Table::Outdated, &JobId(9), Some(()));
    changes
}

fn fixture(format: u64) -> Changes {
    let bytes = |text: &str| {
        (0..text.len())
            .step_by(2)
            .map(|at| u8::from_str_radix(&text[at..at + 2], 16).unwrap())
            .collect()
    };
    let records = FIXTURES[format as usize - 1].lines().map(|line| line.split_once(' ').unwrap());
    Changes(records.map(|(key, value)| (bytes(key), Some(bytes(value)))).collect())
}

fn open(folder: &Path) -> Result<(Store, Records), StoreError> {
    Store::open(folder, |records| Ok(records.clone()))
}

/// The files as `kill -9` leaves them, after these saves.
fn files(saves: &[Changes]) -> [Vec<u8>; 2] {
    let parent = tempfile::tempdir().unwrap();
    let folder = parent.path().join("store");
    let (mut store, _) = open(&folder).unwrap();
    saves.iter().for_each(|changes| store.save(changes).unwrap());
    [DATABASE, LATEST].map(|name| fs::read(folder.join(name)).unwrap())
}

fn set_format(store: &Store, format: u64) {
    let transaction = store.database.as_ref().unwrap().begin_write().unwrap();
    transaction.open_table(ABOUT).unwrap().insert("format", format).unwrap();
    transaction.commit().unwrap();
}

fn folder_with(files: &[Vec<u8>; 2]) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join(DATABASE), &files[0]).unwrap();
    fs::write(folder.path().join(LATEST), &files[1]).unwrap();
    folder
}

#[test]
fn what_is_written_is_still_the_latest_format() {
    let hex = |bytes: &[u8]| bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>();
    let records: Records =
        sample().0.into_iter().filter_map(|(key, value)| Some((key, value?))).collect();
    let tables: BTreeSet<_> = records.keys().map(|key| key[0]).collect();
    assert_eq!(tables, (1..=records::Table::Runs as u8).collect());
    let text: String =
        records.iter().map(|(key, value)| format!("{} {}\n", hex(key), hex(value))).collect();
    assert!(
        Some(&&*text) == FIXTURES.last(),
        "a new format needs a new number, and this fixture:\n{text}"
    );
}

#[test]
fn a_store_of_any_format_has_its_names_placement_and_detached_actors() {
    for format in 1..=FORMAT {
        let folder = folder_with(&files(&[]));
        let (mut store, _) = open(folder.path()).unwrap();
        store.save(&fixture(format)).unwrap();
        // A letter of an older protocol may not decode.
        let letter = [Table::Letters as u8].into_iter().chain([9; 9]).collect();
        store.save(&Changes(vec![(letter, (format < FORMAT).then(|| vec![0xff]))])).unwrap();
        set_format(&store, format);
        drop(store);
        for _as_it_was_and_once_upgraded in 0..2 {
            let (_, roll) = Store::open(folder.path(), |it| Roll::load(it, DETECTION)).unwrap();
            check_sample(roll.snapshot());
        }
    }
}

fn check_sample(Snapshot { nodes, names, processes, reservations, .. }: Snapshot) {
    let used: Vec<_> = nodes[0].resources.iter().map(|each| (&*each.name, each.used)).collect();
    assert_eq!((nodes.len(), used), (1, vec![("cpu", 3.0), ("cuda", 0.5)]));
    assert_eq!((names.len(), &*names[0].0.name, names[0].1.peer.id), (1, "kept", id(4)));
    assert_eq!(reservations[0].nodes, Ok(vec!["a".into()]));
    let of = |name: &str| processes.iter().find(|process| process.name == name).unwrap();
    assert!(of("Keeper#0").is_detached && of("Keeper#0").state == ProcessState::Running);
    let mut stranded = processes.iter().filter(|process| process.name == "Keeper#1");
    assert!(stranded.any(|it| matches!(it.state, ProcessState::Waiting(_))));
}

#[test]
fn a_damaged_store_is_refused_and_left_alone_unless_every_record_is_whole() {
    let last = Changes(vec![(vec![99], Some(b"the last save".to_vec()))]);
    let whole = files(&[fixture(FORMAT), last]);
    let (_, records) = open(folder_with(&whole).path()).unwrap();
    let len = whole[0].len();
    let cuts = [0, 5, 400, 4096, len / 2, len - 1].map(|len| whole[0][..len].to_vec());
    let is_used = |at: &usize| *at < len && whole[0][*at..].iter().take(8).any(|&byte| byte != 0);
    let last_at = whole[0].windows(8).position(|bytes| bytes == b"the last").unwrap();
    let places = (0..320).step_by(9).chain((4096..len).step_by(4096 + 3)).filter(is_used);
    let flips = places.take(60).chain([last_at]).map(|at| {
        let mut bytes = whole[0].clone();
        bytes[at] ^= 0x55;
        bytes
    });
    let databases = cuts.into_iter().chain(flips).map(|bytes| [bytes, whole[1].clone()]);
    let mut refused = 0;
    for damaged in databases.chain([[whole[0].clone(), vec![2]]]) {
        let folder = folder_with(&damaged);
        match open(folder.path()) {
            Ok((_, read)) => assert!(read == records),
            Err(error) => {
                assert!(
                    error.contains("cut short or damaged") && error.contains("move"),
                    "{error}"
                );
                let now =
                    [DATABASE, LATEST].map(|name| fs::read(folder.path().join(name)).unwrap());
                assert!(now == damaged);
                refused += 1;
            }
        }
    }
    assert!(refused > 8, "{refused}");
}

#[test]
fn a_store_of_another_format_or_head_is_refused() {
    let folder = folder_with(&files(&[]));
    let (store, _) = open(folder.path()).unwrap();
    assert!(open(folder.path()).err().unwrap().contains("another head"));
    set_format(&store, 9);
    drop(store);
    assert!(
        open(folder.path()).err().unwrap().contains("has format 9, and this release reads 1 to 4")
    );
}

#[test]
fn a_head_does_not_write_over_what_another_has_saved() {
    let folder = folder_with(&files(&[]));
    let (mut store, _) = open(folder.path()).unwrap();
    fs::write(folder.path().join(LATEST), 1u64.to_le_bytes()).unwrap();
    assert!(store.save(&sample()).unwrap_err().to_string().contains("another head"));
}
