//! Finding and opening devices by name.

use tensorferry::sim::SimBackend;
use tensorferry::{
    DeviceKind, DeviceOptions, Error, devices, open, open_default, open_with, register,
};

#[test]
fn a_name_gives_one_device_while_a_handle_or_a_buffer_lives() {
    let first = open("cpu:7").unwrap();
    assert_eq!(first, open("cpu:7").unwrap());
    assert_ne!(first, open("cpu:8").unwrap());
    let (weak, buffer) = (first.downgrade(), first.upload(&[1_u8]).unwrap());
    drop(first);
    assert_eq!(buffer.device(), &open("cpu:7").unwrap());
    drop(buffer);
    assert!(weak.upgrade().is_none());
    assert_eq!(open("cpu:7").unwrap().stats().driver_allocations(), 0);
}

#[test]
fn threads_that_open_a_name_at_once_get_one_device() {
    let threads: Vec<_> = (0..8).map(|_| std::thread::spawn(|| open("sim:2").unwrap())).collect();
    let opened: Vec<_> = threads.into_iter().map(|thread| thread.join().unwrap()).collect();
    assert!(opened.iter().all(|device| *device == opened[0]));
}

#[test]
fn options_give_a_distinct_device() {
    let (shared, own) = (open("cpu").unwrap(), open_with("cpu:0", DeviceOptions::new()).unwrap());
    assert_eq!(shared.id(), own.id());
    let error = own.tuple([shared.upload(&[1_u8]).unwrap()]).unwrap_err();
    assert!(error.to_string().contains("another opening"), "{error}");
}

#[test]
fn a_lost_device_is_opened_afresh() {
    let lost = open("sim:3").unwrap();
    lost.backend::<SimBackend>().unwrap().controller().lose_device();
    assert!(lost.upload(&[1_u8]).and_then(|buffer| buffer.ready().wait()).is_err());
    assert_eq!(open("sim:3").unwrap().upload(&[1_u8]).unwrap().to_vec::<u8>().unwrap(), [1]);
}

#[test]
fn bad_names_say_what_is_wrong() {
    for (name, cause) in [
        ("", "the backends are cpu"),
        ("tpu:0", "the backends are cpu"),
        ("cpu:", "looks like cpu:0"),
        ("cpu:-1", "looks like cpu:0"),
        ("cpu:+1", "looks like cpu:0"),
        ("cpu:0:0", "looks like cpu:0"),
        ("cpu:99999999999999999999999", "looks like cpu:0"),
        ("cpu:64", "the last CPU device is cpu:63"),
        ("\u{1b}[2J", "\\u{1b}"),
    ] {
        let error = open(name).unwrap_err().to_string();
        assert!(error.contains(cause), "{name:?} gave {error}");
    }
}

#[test]
fn the_default_is_never_simulated_or_software() {
    let kind = open_default().unwrap().info().kind();
    assert!(
        matches!(kind, DeviceKind::Host | DeviceKind::DiscreteGpu | DeviceKind::IntegratedGpu),
        "{kind}"
    );
}

#[test]
fn an_outside_backend_is_listed_and_opened() {
    let absent = || Err(Error::unavailable("mine", "no card is fitted"));
    register("mine", absent, SimBackend::new).unwrap();
    assert_eq!(open("mine:1").unwrap().upload(&[7_i32]).unwrap().to_vec::<i32>().unwrap(), [7]);
    let listed = devices().unavailable.into_iter().find(|entry| entry.backend == "mine").unwrap();
    assert_eq!(listed.reason, "no card is fitted");
    for taken_or_bad in ["mine", "cuda", "", "a:b"] {
        assert!(register(taken_or_bad, absent, SimBackend::new).is_err(), "{taken_or_bad:?}");
    }
}

#[test]
fn a_backend_that_lists_another_name_is_told_so() {
    register("misnamed", tensorferry::sim::devices, SimBackend::new).unwrap();
    let listed = devices().unavailable.into_iter().find(|entry| entry.backend == "misnamed");
    assert!(listed.unwrap().reason.contains("its ids must be misnamed:N"));
}
