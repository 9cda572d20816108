//! An async loop that uploads batch n + 1 while batch n is in use.
//!
//! Run it with `cargo run --release --example prefetch`.

use tensorferry::{Buffer, Device, ElementType, Literal, Result, Shape};

const STEPS: u64 = 100_000;
const WARM_UP: u64 = 1_000;
const ROWS: u64 = 4;
const COLUMNS: u64 = 16;

/// Stands in for a data loader. The upload takes the batch and returns at once.
fn start_upload(device: &Device, step: u64) -> Result<Buffer> {
    let values = (step..step + ROWS * COLUMNS).collect();
    device.upload(Literal::from_vec::<u64>(values, [ROWS, COLUMNS])?)
}

/// The process's resident memory in KiB, where the system tells.
fn resident_kib() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    status
        .lines()
        .find_map(|line| line.strip_prefix("VmRSS:")?.trim().strip_suffix(" kB")?.parse().ok())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let device = tensorferry::open("cpu:0")?;
    let mut total = device.zeros(&Shape::array(ElementType::U64, [])?)?;
    let mut batch = start_upload(&device, 0)?;
    let mut warm = None;
    for step in 0..STEPS {
        // The kernel is ordered after its batch's upload, so nothing here waits for that.
        let used = device.launch().read(&batch).write(&mut total).spawn(|inputs, outputs| {
            outputs[0].as_mut_slice::<u64>()?[0] +=
                inputs[0].as_slice::<u64>()?.iter().sum::<u64>();
            Ok(())
        })?;
        // The old batch's memory is reused only once the kernel is done with it.
        batch = start_upload(&device, step + 1)?;
        used.await?;
        if step == WARM_UP {
            warm = Some((device.stats(), resident_kib()));
        }
    }

    let count = ROWS * COLUMNS;
    let expected = count * STEPS * (STEPS - 1) / 2 + STEPS * count * (count - 1) / 2;
    let (warm, warm_kib) = warm.expect("the loop is longer than the warm-up");
    let (end, end_kib) = (device.stats(), resident_kib());
    assert_eq!(total.to_vec::<u64>()?, [expected]);
    assert_eq!(end.driver_allocations(), warm.driver_allocations());
    assert_eq!(end.memory.reserved, warm.memory.reserved);
    println!("{STEPS} steps with no driver allocation after warm-up");
    if let Some((warm_kib, end_kib)) = warm_kib.zip(end_kib) {
        println!("resident memory went from {warm_kib} to {end_kib} KiB");
        assert!(end_kib < warm_kib + 1024, "memory is flat");
    }
    Ok(())
}

#[test]
fn a_steady_loop_allocates_nothing() -> Result<()> {
    main()
}
