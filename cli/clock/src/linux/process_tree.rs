//! Lists and signals the descendants of this process.

use std::{fs, path::Path, process};

use crate::types::ClockError;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Thread {
    pub process_id: i32,
    pub id: i32,
}

impl Thread {
    pub fn format_path(self, file_name: &str) -> String {
        format!("/proc/{}/task/{}/{file_name}", self.process_id, self.id)
    }
}

pub struct ProcessTree {
    is_ignored: fn(&[u8]) -> bool,
    /// A shell that starts this program with `exec` passes on its background jobs as children.
    inherited_children: Vec<i32>,
}

impl ProcessTree {
    pub fn new(is_ignored: fn(&[u8]) -> bool) -> Result<Self, ClockError> {
        if !Path::new("/proc/thread-self/children").exists() {
            return Err(ClockError::NoProcessTree);
        }
        Ok(Self { is_ignored, inherited_children: list_children(&list_own_threads()) })
    }

    /// Lists the threads of every descendant. Those of one process are adjacent.
    pub fn list_threads(&self) -> Vec<Thread> {
        let mut pending = list_children(&list_own_threads());
        pending.retain(|process_id| !self.inherited_children.contains(process_id));
        let mut threads = Vec::new();
        while let Some(process_id) = pending.pop() {
            let arguments = fs::read(format!("/proc/{process_id}/cmdline")).unwrap_or_default();
            if !(self.is_ignored)(&arguments) {
                let process_threads = list_process_threads(process_id);
                pending.extend(list_children(&process_threads));
                threads.extend(process_threads);
            }
        }
        threads
    }

    pub fn list_processes(&self) -> Vec<i32> {
        let mut ids: Vec<_> = self.list_threads().iter().map(|thread| thread.process_id).collect();
        ids.dedup();
        ids
    }
}

pub fn list_own_threads() -> Vec<Thread> {
    list_process_threads(process::id() as i32)
}

/// Returns no threads if the process has exited.
pub fn list_process_threads(process_id: i32) -> Vec<Thread> {
    let entries = fs::read_dir(format!("/proc/{process_id}/task")).into_iter().flatten().flatten();
    let ids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    ids.map(|id| Thread { process_id, id }).collect()
}

/// Linux lists the children of each thread separately.
fn list_children(threads: &[Thread]) -> Vec<i32> {
    let mut children = Vec::new();
    for thread in threads {
        let ids = fs::read_to_string(thread.format_path("children")).unwrap_or_default();
        children.extend(ids.split_whitespace().filter_map(|id| id.parse::<i32>().ok()));
    }
    children
}

pub fn is_alive(process_id: i32) -> bool {
    Path::new(&format!("/proc/{process_id}")).exists()
}

/// Names a process in a message. Its arguments are omitted, since they may contain a secret.
pub fn describe_process(process_id: i32) -> String {
    let name = fs::read_to_string(format!("/proc/{process_id}/comm")).unwrap_or_default();
    format!("{} (process {process_id})", name.trim_end().escape_debug())
}

/// Sends `signal` to one thread, or to the process. It has no effect if the target has exited.
#[allow(unsafe_code, reason = "std has no interface to kill or tgkill")]
pub fn send_signal(process_id: i32, thread_id: Option<i32>, signal: i32) {
    // SAFETY: neither call takes a pointer.
    unsafe {
        match thread_id {
            Some(thread_id) => libc::syscall(libc::SYS_tgkill, process_id, thread_id, signal),
            None => libc::kill(process_id, signal).into(),
        };
    }
}
