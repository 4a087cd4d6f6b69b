//! Settings from flags, variables and a file, and what launchers' variables say.

use std::ffi::OsString;
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::unix::ffi::OsStringExt;
use std::path::Path;

use proptest::prelude::*;
use proptest::test_runner::{self, RngSeed};
use stayput_scheduler::ConfigError;
use stayput_scheduler::config::{Config, Launcher};

type Pairs<'a> = &'a [(&'a str, &'a str)];

const FILE: &str = "/h/.config/stayput/config.toml";

fn owned<T: for<'a> From<&'a str>>(pairs: Pairs<'_>) -> Vec<(T, T)> {
    pairs.iter().map(|(name, value)| (T::from(name), T::from(value))).collect()
}

fn load(
    flags: Pairs<'_>,
    variables: Pairs<'_>,
    file: impl AsRef<[u8]>,
) -> Result<Config, ConfigError> {
    let variables = owned(&[("HOME", "/h")]).into_iter().chain(owned(variables));
    Config::from_sources(&owned(flags), variables, |path| match path == Path::new(FILE) {
        true => Ok(file.as_ref().to_vec()),
        false => Err(io::ErrorKind::NotFound.into()),
    })
}

fn launcher(variables: &str) -> Result<Option<Launcher>, ConfigError> {
    Launcher::from_variables(|name| {
        variables
            .split(' ')
            .find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))
            .map(Into::into)
    })
}

#[test]
fn flags_beat_variables_which_beat_the_file() {
    let file = "port = 1\ncpus = 1\nnamespace = 'file'\nlabels = { a = 'file' }";
    let variables = [("STAYPUT_PORT", "2"), ("STAYPUT_CPUS", " 2 "), ("STAYPUT_NAMESPACE", "")];
    let config =
        load(&[("port", "3"), ("labels", "b=1"), ("labels", "c=x=y")], &variables, file).unwrap();
    assert_eq!((config.port, config.cpus, &*config.namespace), (3, Some(2.0), "file"));
    assert_eq!(Vec::from_iter(config.labels), owned(&[("b", "1"), ("c", "x=y")]));
}

#[test]
fn the_defaults_in_the_table_are_the_real_ones() {
    let plain = load(&[], &[("XDG_STATE_HOME", "/s")], "").unwrap();
    assert_eq!(plain.secret_file, Path::new("/h/.config/stayput/secret"));
    assert_eq!((&*plain.state_dir, plain.to_variables()), (Path::new("/s/stayput"), vec![]));
    let values = |config: Config| format!("{config:?}").split("given").next().unwrap().to_owned();
    for setting in Config::settings() {
        if !setting.default.contains([' ', '$']) && setting.default != "any" {
            let stated = load(&[(setting.key, setting.default)], &[("XDG_STATE_HOME", "/s")], "");
            assert_eq!(values(stated.unwrap()), values(plain.clone()));
        }
    }
}

#[test]
fn a_file_means_the_same_however_it_was_saved_or_spelt() {
    let file = "memory_bytes = 1_000\nencrypt = false\ndashboard = 'off'\nstate_dir = 'state'\n\
                secret_file = '~/key'\n[resources]\nDisk = 0.5\n[accelerators]\ntpu = ['a', 1]\n";
    let flags = [
        ("memory_bytes", "1000"),
        ("encrypt", "No"),
        ("dashboard", "OFF"),
        ("state_dir", "/h/.config/stayput/state"),
        ("secret_file", "/h/key"),
        ("resources", "Disk = 0.5"),
        ("accelerators", "tpu=a,1"),
    ];
    let expected = load(&flags, &[], "").unwrap();
    assert_eq!((expected.encrypt, &expected.dashboard), (false, &None));
    assert_eq!(expected.accelerators["tpu"], ["a", "1"]);
    let windows = format!("\u{feff}{}", file.replace('\n', "\r\n"));
    let utf16 = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let respelt = file.replace("memory_bytes", "Memory-Bytes").replace("resources", "RESOURCES");
    for saved in [file.into(), windows.into_bytes(), utf16, respelt.into_bytes()] {
        assert_eq!(load(&[], &[], saved).unwrap(), expected);
    }
}

#[test]
fn a_fault_in_the_file_names_its_line_and_the_fix() {
    for (file, expected) in [
        ("\nadress = 'a'", "2: \"adress\" is no setting; the nearest is address"),
        ("detection = 1", "1: \"detection\" is no setting; the nearest is detection_ms"),
        ("\n\nlink = 'tcp'", "3: link is \"tcp\"; set it to auto or quic"),
        ("[resources]\ndisk = nan", "2: resources.disk is \"nan\"; set it to 0 or"),
        ("port = 1\nPORT = 2", "2: port is set on line 1 too"),
        ("port = [1]", "1: port is a list"),
        ("[stayput]\nport = 1", "1: \"stayput\" is no setting; put settings at the top"),
        ("accelerators.tpu = 4", "1: accelerators.tpu is no list"),
        ("\nhost = eth0", "2: \"host = eth0\" is not TOML"),
    ] {
        let why = load(&[], &[], file).unwrap_err();
        assert!(why.starts_with(&format!("{FILE}:{expected}")), "{why}");
    }
}

#[test]
fn a_named_file_must_exist_and_be_small() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("a.toml");
    let load = || Config::load(&owned(&[("config", path.to_str().unwrap())])).unwrap_err();
    assert!(load().contains("cannot be read"));
    std::fs::File::create(&path).unwrap().set_len(1 << 32).unwrap();
    assert!(load().contains("larger than 256 KiB"));
}

#[test]
fn a_bad_flag_or_variable_is_named() {
    assert_eq!(
        load(&[], &[("STAYPUT_ARENA_IDLE_MS", "5s")], "").unwrap_err(),
        "STAYPUT_ARENA_IDLE_MS is \"5s\"; set it to a whole number above zero, with no unit".into()
    );
    let bytes = [("STAYPUT_LINK".into(), OsString::from_vec(vec![0xff]))];
    assert!(Config::from_sources(&[], bytes, |_| Ok(vec![])).unwrap_err().ends_with("not text"));
    let addresses =
        ["7463", "a:0", "a:65536", "http://a:1", "[a]:1", "10.0.0:1"].map(|a| ("address", a));
    let others = [
        ("ports", "9-1"),
        ("cpus", "-1"),
        ("labels", "a"),
        ("resources", "cpu=1"),
        ("host", "a:1"),
    ];
    for (key, text) in addresses.into_iter().chain(others) {
        let why = load(&[(key, text)], &[], "").unwrap_err();
        assert!(why.starts_with(&format!("--{key} is {text:?}; ")), "{why}");
    }
}

#[test]
fn only_a_variable_near_a_real_one_draws_a_warning() {
    let names = ["ADRESS", "TEST_MODELS", "DOUBLE_DEVICES", "BENCH_SYSTEMS", "TEST_PTX"];
    let names = names.map(|name| format!("STAYPUT_{name}"));
    assert_eq!(
        load(&[], &names.each_ref().map(|name| (name.as_str(), "1")), "").unwrap().warnings,
        ["STAYPUT_ADRESS is no setting and is ignored; the nearest is STAYPUT_ADDRESS"]
    );
}

#[test]
fn workers_get_the_process_settings_that_were_set() {
    let mut config = load(&[("link", "auto"), ("cpus", "2")], &[], "ports = '5 - 9'").unwrap();
    config.encrypt = false;
    let expected =
        [("STAYPUT_LINK", "auto"), ("STAYPUT_ENCRYPT", "false"), ("STAYPUT_PORTS", "5-9")];
    assert_eq!(config.to_variables(), owned(&expected));
}

#[test]
fn the_loopback_interface_is_found_by_name() {
    let loopback = IpAddr::from(Ipv4Addr::LOCALHOST);
    let config = load(&[("host", "lo")], &[], "").unwrap();
    assert_eq!(config.resolve_host(None), Ok((loopback, loopback)));
}

#[test]
fn launchers_say_which_node_this_is() {
    let slurm = "SLURM_NODEID=1 SLURM_LOCALID=2 SLURM_JOB_NODELIST=gpu[01-04,07],login";
    let torchrun = "MASTER_ADDR=fd00::1 GROUP_RANK=2 LOCAL_RANK=0 WORLD_SIZE=12 LOCAL_WORLD_SIZE=4";
    for (variables, expected) in [
        (slurm.to_owned(), ("slurm", 1, 6, "gpu01", false)),
        (format!("{slurm} SLURM_STEP_NODELIST=r[2-3]n[08-10]"), ("slurm", 1, 6, "r2n08", false)),
        (format!("{slurm} MASTER_ADDR=x NODE_RANK=0"), ("slurm", 1, 6, "gpu01", false)),
        (format!("{slurm} SLURM_PROCID=9 SLURM_NTASKS=24"), ("slurm", 1, 6, "gpu01", false)),
        (
            format!("{slurm} SLURM_PROCID=9 SLURM_NTASKS=24 SLURM_GPUS_PER_TASK=1"),
            ("slurm", 9, 24, "gpu01", true),
        ),
        (format!("{slurm} {torchrun}"), ("torchrun", 2, 3, "fd00::1", true)),
        (format!("{torchrun} GROUP_WORLD_SIZE=5"), ("torchrun", 2, 5, "fd00::1", true)),
    ] {
        let it = launcher(&variables).unwrap().unwrap();
        assert_eq!((it.name, it.rank, it.nodes, &*it.head_host, it.is_first_on_node), expected);
    }
    assert_eq!(launcher("MASTER_ADDR=x SLURM_JOB_NODELIST=a"), Ok(None));
    for list in ["a", "a[1-3", "a[3-1]", "a[]", "a,,b", "a[0-18446744073709551615]"] {
        assert!(launcher(&format!("SLURM_NODEID=1 SLURM_JOB_NODELIST={list}")).is_err(), "{list}");
    }
}

proptest! {
    #![proptest_config(test_runner::Config {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    })]

    #[test]
    fn any_text_is_refused_by_name_or_reaches_a_worker_unchanged(
        text in "[0-9]{1,5}(-[0-9]{1,5})?|[-a1:=,.\\[\\] ]{0,9}|.{0,9}",
    ) {
        for setting in Config::settings() {
            match load(&[], &[(&setting.variable(), &text)], "") {
                Err(why) => prop_assert!(why.starts_with(&setting.variable()), "{}", why),
                Ok(config) => {
                    let variables = config.to_variables().into_iter().map(|(n, v)| (n.into(), v.into()));
                    let worker = Config::from_sources(&[], variables, |_| Ok(vec![])).unwrap();
                    prop_assert_eq!(worker.to_variables(), config.to_variables());
                }
            }
        }
    }

    #[test]
    fn any_file_is_read_or_refused_by_name(
        file in "(port|labels|accelerators|[=\n\r.,'\"{}\\[\\]é\u{feff} ]|1|a|0x){0,16}",
    ) {
        prop_assert!(load(&[], &[], file).err().is_none_or(|why| why.starts_with(FILE)));
    }

    #[test]
    fn an_address_resolves_to_itself(ip: IpAddr, port in 1..=u16::MAX) {
        let full = SocketAddr::new(ip, port);
        for (text, port) in [(full.to_string(), port), (ip.to_string(), 7463)] {
            let config = load(&[("address", &text)], &[], "").unwrap();
            prop_assert_eq!(config.resolve_address().unwrap(), [SocketAddr::new(ip, port)]);
        }
    }

    #[test]
    fn a_node_list_gives_its_first_host_and_its_length(
        groups in prop::collection::vec(("[a-z][a-z-]{0,4}", prop::collection::vec((0..200, 0..9), 1..4)), 1..4),
    ) {
        let (mut hosts, mut patterns) = (Vec::new(), Vec::new());
        for (prefix, ranges) in groups {
            let written = ranges.iter().map(|&(low, more): &(i32, i32)| {
                hosts.extend((low..=low + more).map(|number| format!("{prefix}{number:03}")));
                if more == 0 { format!("{low:03}") } else { format!("{low:03}-{:03}", low + more) }
            });
            patterns.push(format!("{prefix}[{}]", written.collect::<Vec<_>>().join(",")));
        }
        let found = launcher(&format!("SLURM_NODEID=0 SLURM_NODELIST={}", patterns.join(",")));
        let found = found.unwrap().unwrap();
        prop_assert_eq!((&found.head_host, found.nodes), (&hosts[0], hosts.len()));
    }
}
