//! Child processes and folders that go when their owner does, however it ends.

use std::{
    collections::BTreeMap,
    fs::File,
    net::TcpListener,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus, Stdio},
    sync::{
        LazyLock, Mutex,
        atomic::{AtomicU16, Ordering},
    },
};

/// A program of one of the groups in `install.sh`, which is run on first use.
pub fn tool(group: &'static str, program: &str) -> Command {
    static FOLDERS: Mutex<BTreeMap<&str, PathBuf>> = Mutex::new(BTreeMap::new());
    let mut folders = FOLDERS.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
    let folder = folders.entry(group).or_insert_with(|| {
        let script = super::repository("tests/support/install.sh");
        let output = Command::new("bash").args([&script, group]).stderr(Stdio::inherit()).output().unwrap();
        assert!(output.status.success(), "cannot install {group}; the reason is printed above");
        String::from_utf8(output.stdout).unwrap().trim().into()
    });
    let mut command = Command::new(folder.join(program));
    command.env("PATH", format!("{}:{}", folder.display(), std::env::var("PATH").unwrap()));
    command
}

/// Runs to the end, and returns stdout. Any other status than success fails the test.
pub async fn output_of(command: impl Into<tokio::process::Command>) -> String {
    let mut command = command.into();
    let output = command.output().await.unwrap();
    let (stdout, stderr) = (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    assert!(output.status.success(), "{:?} failed:\n{stdout}{stderr}", command.as_std().get_program());
    stdout.into()
}

/// Gives the command a network of its own, with nothing but loopback. It is for programs that listen everywhere.
pub fn isolate(command: &mut Command) -> &mut Command {
    let enter = || {
        // SAFETY: these are plain system calls on values of our own, which is all that a forked child may make.
        let succeeded = unsafe {
            let mut loopback: libc::ifreq = std::mem::zeroed();
            (loopback.ifr_name[0], loopback.ifr_name[1]) = (b'l' as _, b'o' as _);
            loopback.ifr_ifru.ifru_flags = libc::IFF_UP as _;
            (libc::unshare(libc::CLONE_NEWNET) == 0 || libc::unshare(libc::CLONE_NEWUSER | libc::CLONE_NEWNET) == 0)
                && libc::ioctl(
                    libc::socket(libc::AF_INET, libc::SOCK_DGRAM | libc::SOCK_CLOEXEC, 0),
                    libc::SIOCSIFFLAGS as _,
                    &loopback,
                ) == 0
        };
        if succeeded { Ok(()) } else { Err(std::io::Error::last_os_error()) }
    };
    // SAFETY: as above.
    unsafe { command.pre_exec(enter) }
}

/// From below the ephemeral range, so that no outgoing connection takes it first.
pub fn free_port() -> u16 {
    static NEXT: LazyLock<AtomicU16> = LazyLock::new(|| (12_000 + (std::process::id() % 18) as u16 * 1000).into());
    std::iter::repeat_with(|| NEXT.fetch_add(1, Ordering::Relaxed))
        .find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok())
        .unwrap()
}

/// Runs a shell command once our end of its pipe closes, which even SIGKILL brings about.
struct Watchdog(Child);

impl Watchdog {
    fn new(script: &str, argument: impl AsRef<std::ffi::OsStr>) -> Self {
        let mut shell = Command::new("bash");
        shell.args(["-c", &format!("read -r _; {script}"), "watchdog"]).arg(argument).process_group(0);
        Self(shell.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap())
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        drop(self.0.stdin.take());
        let _ = self.0.wait();
    }
}

pub struct Scratch(PathBuf, Watchdog);

impl Scratch {
    pub fn new() -> Self {
        let path = tempfile::Builder::new().prefix("nodeclaim-reaper-").tempdir().unwrap().keep();
        // A server that is being killed may still be writing there.
        let watchdog = Watchdog::new(r#"rm -rf "$1" || { sleep 1; rm -rf "$1"; }"#, &path);
        Self(path, watchdog)
    }

    pub fn path(&self, name: &str) -> String {
        self.0.join(name).to_str().unwrap().into()
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> String {
        std::fs::write(self.path(name), content).unwrap();
        self.path(name)
    }
}

pub struct Process {
    child: Child,
    watchdog: Option<Watchdog>,
    log: String,
}

impl Process {
    pub fn start(command: &mut Command, log: &str) -> Self {
        let file = File::options().create(true).append(true).open(log).unwrap();
        command.stdin(Stdio::null()).stdout(file.try_clone().unwrap()).stderr(file).process_group(0);
        let child = command.spawn().unwrap_or_else(|error| panic!("cannot start {:?}: {error}", command.get_program()));
        Self { watchdog: Some(Watchdog::new(r#"kill -KILL -- "-$1""#, child.id().to_string())), child, log: log.into() }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(&self.log).unwrap_or_default()).into()
    }

    pub fn end_of_log(&self) -> String {
        let log = self.log();
        let lines: Vec<_> = log.lines().collect();
        lines[lines.len().saturating_sub(30)..].join("\n")
    }

    /// `VmRSS` is resident now, and `VmHWM` the most that ever was.
    pub fn mebibytes(&self, field: &str) -> f64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.id())).unwrap();
        let line = status.lines().find(|line| line.starts_with(field)).unwrap();
        line.split_whitespace().nth(1).unwrap().parse::<f64>().unwrap() / 1024.0
    }

    pub fn signal(&self, signal: i32) {
        // SAFETY: kill takes no pointers, and the child has not been reaped, so the id is still its own.
        unsafe { libc::kill(self.id() as i32, signal) };
    }

    pub fn exit_status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().unwrap()
    }

    /// Waits until `ready` says so, failing with the log if the process ends first.
    pub async fn until_ready(&mut self, mut ready: impl AsyncFnMut() -> bool) {
        super::until("a server is ready", async || {
            assert!(self.exit_status().is_none(), "a server ended while starting:\n{}", self.log());
            ready().await
        })
        .await;
    }

    pub fn kill(&mut self) {
        drop(self.watchdog.take());
        let _ = self.child.wait();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}
