//! The clock on Linux.

mod activity;
mod coverage;
mod files;
mod go;
mod process_tree;

use std::{
    env,
    ffi::OsString,
    sync::{Arc, atomic::Ordering::SeqCst},
    time::Duration,
};

use parking_lot::Mutex;

use self::{
    activity::{ActivityScanner, read_monotonic_time, read_status},
    coverage::Coverage,
    files::ClockFiles,
    go::GoProcesses,
    process_tree::{ProcessTree, send_signal},
};
use crate::{
    shared_state::PATH_VARIABLE,
    types::{Activity, ClockError, Unreached},
};

pub struct ProcessClock {
    files: ClockFiles,
    tree: ProcessTree,
    go_processes: Arc<GoProcesses>,
    scanner: Mutex<ActivityScanner>,
}

impl ProcessClock {
    /// Call it once, on the thread that starts the programs. `is_ignored` takes a process's
    /// NUL-separated arguments, and selects the helpers that never run and have no children.
    pub fn new(is_ignored: fn(&[u8]) -> bool) -> Result<Self, ClockError> {
        Ok(Self {
            tree: ProcessTree::new(is_ignored)?,
            files: ClockFiles::new()?,
            go_processes: GoProcesses::start_patching(),
            scanner: Mutex::default(),
        })
    }

    /// Lists the environment variables that put a program on the clock.
    pub fn list_variables(&self) -> [(&'static str, OsString); 2] {
        let mut libraries = self.files.library_path.clone().into_os_string();
        if let Some(others) = env::var_os("LD_PRELOAD") {
            libraries.extend([":".into(), others]);
        }
        let path_variable = PATH_VARIABLE.to_str().expect("the name is ASCII");
        [("LD_PRELOAD", libraries), (path_variable, self.files.state_path.clone().into())]
    }

    /// Sets how far virtual time is ahead of real time. `offset` must not decrease.
    pub fn set_offset(&self, offset: Duration) {
        let nanos = offset.as_nanos() as i64;
        self.files.get_state().offset.store(nanos, SeqCst);
        self.go_processes.set_offset(nanos);
    }

    /// Sends SIGALRM to each process whose timer has expired. Call it every few milliseconds.
    pub fn fire_alarms(&self) {
        let state = self.files.get_state();
        let now = read_monotonic_time(state);
        for slot in &state.alarms {
            let process_id = slot.process_id.load(SeqCst);
            if process_id <= 0 {
                continue;
            }
            let (deadline, interval) = (slot.deadline.load(SeqCst), slot.interval.load(SeqCst));
            let next_deadline = if interval > 0 { now.saturating_add(interval) } else { 0 };
            if !process_tree::is_alive(process_id) {
                slot.deadline.store(0, SeqCst);
                slot.process_id.store(0, SeqCst);
            } else if (1..=now).contains(&deadline)
                && slot.deadline.compare_exchange(deadline, next_deadline, SeqCst, SeqCst).is_ok()
                // A process in another PID namespace writes an id that is not its own here.
                && self.tree.list_processes().contains(&process_id)
            {
                slot.started_at.store(now, SeqCst);
                send_signal(process_id, None, libc::SIGALRM);
            }
        }
    }

    /// Compares the threads of this process and its descendants with the previous scan.
    /// `has_new_input` says that this process has started a program or served a request since.
    pub fn scan_activity(&self, has_new_input: bool) -> Activity {
        let state = self.files.get_state();
        let has_go_process = self.go_processes.has_process();
        self.scanner.lock().scan_threads(&self.tree, state, has_new_input, has_go_process)
    }

    /// A process that has exited does not count, even if it has not been reaped.
    pub fn has_descendants(&self) -> bool {
        self.tree.list_threads().into_iter().any(|thread| read_status(thread).is_some())
    }

    /// Finds a descendant that is waiting for a timer on real time.
    pub fn find_unreached_timer(&self) -> Option<Unreached> {
        self.inspect_coverage().find_unreached_timer()
    }

    /// Finds a TCP connection from a descendant to a server that is neither one nor this process.
    pub fn find_foreign_server(&self) -> Option<Unreached> {
        // The kernel's socket table is not read atomically, so one reading can omit a listener.
        self.inspect_coverage().find_foreign_server()?;
        self.inspect_coverage().find_foreign_server()
    }

    /// Finds a foreign server that a program on glibc has connected to since the previous call,
    /// even if that connection is closed.
    pub fn take_foreign_connection(&self) -> Option<Unreached> {
        self.inspect_coverage().take_foreign_connection()
    }

    /// Checks that a client of `server_port` is on the clock. Returns `None` if none is connected.
    pub fn check_client(&self, server_port: u16) -> Option<Result<(), Unreached>> {
        self.inspect_coverage().check_client(server_port)
    }

    /// Checks that the process that listens on `port` is on the clock.
    pub fn check_server(&self, port: u16) -> Result<(), Unreached> {
        self.inspect_coverage().check_server(port)
    }

    fn inspect_coverage(&self) -> Coverage<'_> {
        Coverage::new(&self.tree, &self.files, &self.go_processes)
    }
}
