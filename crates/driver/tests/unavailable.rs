//! Each unusable driver gives a typed reason. The drivers are small C libraries built here.

use std::process::Command;

use ferrolane_driver::Device;

const FAKE_DRIVER: &str = r#"
#include <string.h>
int cuDriverGetVersion(int *version) { *version = VERSION; return STUB; }
int cuInit(unsigned flags) { return INIT; }
int cuDeviceGetCount(int *count) { *count = COUNT; return 0; }
int cuDeviceGet(int *card, int ordinal) { *card = ordinal; return 0; }
int cuDeviceGetName(char *name, int size, int card) { strcpy(name, "Fake"); return 0; }
int cuDeviceGetAttribute(int *value, int which, int card) { *value = which == 75 ? MAJOR : 1; return 0; }
"#;

#[test]
#[ignore = "run by the other tests, in a process with a fake driver"]
fn print_what_opening_gives() {
    let error = Device::open(1).unwrap_err();
    println!("{error:?}: {error}");
}

fn open_with(change: (&str, i32)) -> String {
    let folder = tempfile::tempdir().unwrap();
    let source = folder.path().join("fake.c");
    std::fs::write(&source, FAKE_DRIVER).unwrap();
    let healthy = [("VERSION", 12040), ("STUB", 0), ("INIT", 0), ("COUNT", 2), ("MAJOR", 9)];
    let defines = healthy.map(|(name, value)| {
        format!("-D{name}={}", if name == change.0 { change.1 } else { value })
    });
    let library = folder.path().join("libcuda.so");
    let built = Command::new("cc")
        .args(["-shared", "-fPIC", "-o"])
        .args([library, source])
        .args(defines)
        .status();
    assert!(built.unwrap().success());
    let output = Command::new(std::env::current_exe().unwrap())
        .args(["--ignored", "--nocapture", "print_what_opening_gives"])
        .env("LD_LIBRARY_PATH", folder.path())
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn each_unusable_driver_has_its_own_reason() {
    let cases = [
        (("STUB", 34), "StubDriver: libcuda is the CUDA toolkit's stub"),
        (("INIT", 34), "StubDriver"),
        (("INIT", 100), "NoCard"),
        (("COUNT", 0), "NoCard"),
        (("COUNT", 1), "GPU 1 was asked for, but the driver sees 1"),
        (("VERSION", 11080), "OldDriver { found: (11, 8) }"),
        (("MAJOR", 6), "Fake has compute capability 6.1, but 7.0 is needed"),
        (("INIT", 12345), "cuInit failed with CUDA error 12345"),
        (("", 0), "MissingFunction"),
    ];
    for (change, expected) in cases {
        let said = open_with(change);
        assert!(said.contains(expected), "{change:?} gave {said}");
    }
}
