//! A pseudo-terminal.

use parking_lot::Mutex;
use std::{
    fs::File,
    io::Read,
    os::fd::FromRawFd,
    process::Command,
    ptr::{null, null_mut},
    sync::Arc,
};

const CLEAR_SCREEN: &str = "\u{1b}[2J";

/// The user's end, and the program's.
pub fn open() -> (File, File) {
    let (mut leader, mut follower) = (0, 0);
    // SAFETY: openpty only writes the two descriptors, which we then own.
    unsafe {
        assert_eq!(libc::openpty(&mut leader, &mut follower, null_mut(), null(), null()), 0);
        (File::from_raw_fd(leader), File::from_raw_fd(follower))
    }
}

/// With a program that writes to it, for as long as this is kept.
pub struct Terminal {
    written: Arc<Mutex<Vec<u8>>>,
    _program: tokio::process::Child,
}

impl Terminal {
    pub fn showing(command: Command) -> Self {
        let ((mut display, terminal), written) = (open(), Arc::<Mutex<Vec<u8>>>::default());
        let program = tokio::process::Command::from(command).stdout(terminal).kill_on_drop(true).spawn().unwrap();
        let (log, mut chunk) = (written.clone(), [0; 4096]);
        std::thread::spawn(move || {
            while let Ok(count @ 1..) = display.read(&mut chunk) {
                log.lock().extend(&chunk[..count]);
            }
        });
        Self { written, _program: program }
    }

    /// What has been written since it was last cleared.
    pub fn screen(&self) -> String {
        String::from_utf8_lossy(&self.written.lock()).rsplit(CLEAR_SCREEN).next().unwrap_or_default().into()
    }
}
