//! Modules and kernels that run on the host.

use std::io::Write;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cudarc::driver::sys::CUresult;
use cudarc::driver::{CudaModule, CudaStream, LaunchArgs, LaunchConfig, PushKernelArg};
use cudarc::nvrtc::Ptx;

use crate::support::{GRANULE, KERNELS, READ, create, isolated, map, stream_on};

/// The PTX of `kernels.cu`. Without it the test is skipped.
fn compiled() -> Option<Ptx> {
    let folder = std::env::var(KERNELS).unwrap_or_default();
    let ptx = std::fs::read_to_string(format!("{folder}/tests.ptx"));
    if ptx.is_err() {
        assert!(std::env::var_os("CI").is_none(), "CI must compile the kernels");
        let test = std::thread::current().name().unwrap().to_owned();
        let line = format!("skipped {test}: it needs compiled kernels; use tests/run\n");
        // The harness captures `eprintln!`, but not this.
        std::io::stderr().write_all(line.as_bytes()).unwrap();
    }
    ptx.ok().map(Ptx::from_src)
}

fn outline(version: &str, entries: &[&str]) -> Ptx {
    let entries: String =
        entries.iter().map(|name| format!(".visible .entry {name}(\n)\n")).collect();
    Ptx::from_src(format!("// An outline\n.version {version}\n.target sm_75\n{entries}"))
}

fn launch(arguments: &mut LaunchArgs<'_>) {
    // SAFETY: each caller passes the arguments of the kernel's signature.
    unsafe { arguments.launch(LaunchConfig::for_num_elems(1024)) }.unwrap();
}

fn run_every_kernel(stream: &Arc<CudaStream>, module: &Arc<CudaModule>) {
    let [fill, scale_add, spin, fault] =
        ["fill", "scale_add", "spin", "fault"].map(|name| module.load_function(name).unwrap());
    let (mut values, started) = (stream.alloc_zeros::<f32>(40_001).unwrap(), Instant::now());
    let alone = LaunchConfig { grid_dim: (1, 1, 1), block_dim: (1, 1, 1), shared_mem_bytes: 0 };
    // SAFETY: that is its argument.
    unsafe { stream.launch_builder(&spin).arg(&20_000_000u64).launch(alone) }.unwrap();
    launch(stream.launch_builder(&fill).arg(&mut values).arg(&3f32).arg(&40_000u64));
    let mut in_place = stream.launch_builder(&scale_add);
    launch(in_place.arg(&values).arg(&values).arg(&2f32).arg(&1f32).arg(&40_001u64));
    assert_eq!(stream.clone_dtoh(&values).unwrap(), [vec![7.0; 40_000], vec![1.0]].concat());
    assert!(started.elapsed() >= Duration::from_millis(20));

    launch(&mut stream.launch_builder(&fault));
    assert_eq!(stream.synchronize().unwrap_err().0, CUresult::CUDA_ERROR_ILLEGAL_ADDRESS);
}

#[test]
fn kernels_run_and_a_fault_lasts_until_the_context_is_released() {
    let Some(ptx) = compiled() else { return };
    isolated(&[], || {
        for _ in 0..2 {
            let stream = stream_on(0);
            run_every_kernel(&stream, &stream.context().load_module(ptx.clone()).unwrap());
        }
    });
}

#[test]
fn a_store_that_a_gpu_would_refuse_is_a_fault() {
    let Some(ptx) = compiled() else { return };
    let illegal = CUresult::CUDA_ERROR_ILLEGAL_ADDRESS;
    let on_host = [0f32; 100];
    let cases: [(&dyn Fn() -> u64, _); 4] = [
        (&|| get!(cuMemAlloc_v2(399)), illegal),
        (&|| get!(cuMemAlloc_v2(500)) + 2, CUresult::CUDA_ERROR_MISALIGNED_ADDRESS),
        (&|| map(create(0), 0, READ) + GRANULE as u64 / 2, illegal),
        (&|| on_host.as_ptr() as u64, illegal),
    ];
    isolated(&[], || {
        for (address, fault) in cases {
            let stream = stream_on(0);
            let module = stream.context().load_module(ptx.clone()).unwrap();
            let fill = module.load_function("fill").unwrap();
            launch(stream.launch_builder(&fill).arg(&address()).arg(&3f32).arg(&100u64));
            assert_eq!(stream.synchronize().unwrap_err().0, fault);
        }
    });
}

#[test]
fn a_function_needs_known_ptx_an_entry_and_its_source() {
    isolated(&[("STAYPUT_DOUBLE_COMPUTE_CAPABILITY", "70")], || {
        let refusal = stream_on(0).context().load_module(outline("8.0", &[])).unwrap_err();
        assert_eq!(refusal.0, CUresult::CUDA_ERROR_INVALID_PTX);
    });
    isolated(&[], || {
        let stream = stream_on(0);
        let load = |ptx| stream.context().load_module(ptx).map_err(|error| error.0);
        let source = Ptx::from_src(include_str!("../../../kernels.cu"));
        assert_eq!(load(source).err(), Some(CUresult::CUDA_ERROR_INVALID_IMAGE));
        let too_new = load(outline("9.1", &[])).err();
        assert_eq!(too_new, Some(CUresult::CUDA_ERROR_UNSUPPORTED_PTX_VERSION));
        let module = load(outline("8.0", &["filler"])).unwrap();
        let refusal = |name| module.load_function(name).unwrap_err().0;
        assert_eq!(refusal("fill"), CUresult::CUDA_ERROR_NOT_FOUND);
        assert_eq!(refusal("filler"), CUresult::CUDA_ERROR_NOT_SUPPORTED);
    });
}
