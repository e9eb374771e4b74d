//! Kills the descendants that left their command's process group. It has no effect outside Linux.

use std::{collections::HashSet, fs};

use rustix::process::{Pid, Signal, WaitOptions, getpid, kill_process, waitpid};

/// Makes this process the parent of every orphaned descendant. Dropping it kills all children that
/// did not exist when it was created.
pub struct Subreaper {
    /// A shell that starts this program with `exec` passes on its background jobs as children.
    inherited_children: HashSet<Pid>,
}

impl Subreaper {
    pub fn new() -> Self {
        // If the kernel rejects this, each command still kills its own process group.
        #[cfg(target_os = "linux")]
        let _ = rustix::process::set_child_subreaper(Some(getpid()));
        Self { inherited_children: list_children() }
    }

    /// Returns the number of children that were killed and reaped.
    fn kill_new_children(&self) -> usize {
        let mut reaped_count = 0;
        for &pid in list_children().difference(&self.inherited_children) {
            if kill_process(pid, Signal::KILL).is_ok()
                && waitpid(Some(pid), WaitOptions::empty()).is_ok()
            {
                reaped_count += 1;
            }
        }
        reaped_count
    }
}

impl Drop for Subreaper {
    fn drop(&mut self) {
        // The children of each killed process are reparented to this one, and need another pass.
        while self.kill_new_children() > 0 {}
        // A later orphan would remain a zombie, which a `restart` hook takes for a running process.
        #[cfg(target_os = "linux")]
        let _ = rustix::process::set_child_subreaper(None);
    }
}

/// Linux lists the children of each thread separately.
fn list_children() -> HashSet<Pid> {
    let mut children = HashSet::new();
    let Ok(threads) = fs::read_dir(format!("/proc/{}/task", getpid().as_raw_pid())) else {
        return children;
    };
    for thread in threads.flatten() {
        // The read fails if the thread has exited since the directory was listed.
        let pids = fs::read_to_string(thread.path().join("children")).unwrap_or_default();
        children.extend(pids.split_whitespace().filter_map(|pid| Pid::from_raw(pid.parse().ok()?)));
    }
    children
}
